"""From "Overcoming catastrophic forgetting in neural networks", and its online form from "Progress & Compress"."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.access import Tensors, View
from cl_replay.replay.objectives.base import QuadraticPenalty
from cl_replay.replay.probe import backward_in_evaluation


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
        weight: float = 1.0,
        decay: float | None = None,
        fisher: Literal["sampled", "empirical", "weighted"] = "sampled",
    ) -> None:
        super().__init__(weight)
        require(decay is None or 0 <= decay <= 1, f"objective.decay runs from 0 to 1, not {decay}")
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
        """Averages each sample's squared gradient. Only a backward pass for each suits every network."""
        network, sums = view.network, [torch.zeros_like(each) for each in parameters.values()]
        for batch in view.batches():
            chances, labels = view.outputs(batch).logits.softmax(1), batch.y
            if self.fisher == "sampled":
                labels = torch.multinomial(chances.float().cpu(), 1, generator=view.generator)[:, 0].to(labels)
            with backward_in_evaluation(network):
                for x, task, label, own in zip(batch.x, batch.task, labels, chances.tolist(), strict=True):
                    loss = cross_entropy(network.mask(network(x[None])[1], task)[0], label)
                    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
                    share = own[label] if self.fisher == "weighted" else 1
                    torch._foreach_addcmul_(sums, gradients, gradients, share / view.size)
        return dict(zip(parameters, sums, strict=True))
