"""From "Overcoming catastrophic forgetting in neural networks", and its online form from "Progress & Compress"."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from cl_replay.replay.objectives.base import QuadraticPenalty
from cl_replay.replay.objectives.sample_gradients import sample_gradients
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.settings.type_checks import NonNegative, Range


class EWC(QuadraticPenalty):
    """Half of `weight` times each parameter's Fisher information times its squared distance from earlier values.

    Args:
        weight: Of the penalty.
        decay: Online EWC: each task's end multiplies the earlier information by this, and moves the one anchor.
            By default each task keeps its own anchor.
        fisher: Of a label that is `sampled` from the network's prediction; of the true one, which is `empirical`;
            or of the true one `weighted` by its probability.
    """

    def __init__(
        self,
        weight: NonNegative = 1.0,
        decay: Annotated[float | None, Range(at_least=0, at_most=1)] = None,
        fisher: Literal["sampled", "empirical", "weighted"] = "sampled",
    ) -> None:
        super().__init__(weight)
        self.decay, self.fisher = decay, fisher

    def after_task(self, view: View) -> None:
        if not (parameters := view.network.shared_parameters()):
            return
        for name, fisher in self.fisher_diagonal(view.only("new"), parameters).items():
            now, new = parameters[name].detach(), fisher / 2
            earlier: Tensor = view.state.get(f"importance {name}", torch.zeros_like(new))
            if self.decay is None:
                # The tasks' penalties add up to one around their weighted mean, but for a constant.
                anchor = now.lerp(view.state.get(f"anchor {name}", now), (earlier / (earlier + new)).nan_to_num())
            else:
                anchor, earlier = now.clone(), self.decay * earlier
            view.state[f"anchor {name}"], view.state[f"importance {name}"] = anchor, earlier + new

    def fisher_diagonal(self, view: View, parameters: Tensors) -> Tensors:
        """The mean of each sample's own squared gradient."""
        sums = {name: torch.zeros_like(each) for name, each in parameters.items()}
        for batch in view.batches():
            chances, labels = view.outputs(batch).logits.softmax(1), batch.y
            if self.fisher == "sampled":
                labels = torch.multinomial(chances.float().cpu(), 1, generator=view.generator)[:, 0].to(labels)
            shares = chances.gather(1, labels[:, None])[:, 0]
            shares = (shares if self.fisher == "weighted" else torch.ones_like(shares)) / view.size
            for rows, gradients in sample_gradients(view.network, parameters, batch.replace(y=labels)):
                for name, gradient in gradients.items():
                    sums[name] += torch.tensordot(shares[rows], gradient.square(), 1)
        return sums
