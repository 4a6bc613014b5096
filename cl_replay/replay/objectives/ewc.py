"""From "Overcoming catastrophic forgetting in neural networks", and its online form from "Progress & Compress"."""

from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from torch import Tensor

from cl_replay.replay.objectives import fisher
from cl_replay.replay.objectives.base import QuadraticPenalty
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
        if parameters := view.network.shared_parameters():
            self.consolidate(parameters, fisher.of_view(view.only("new"), parameters, self.fisher), view.state)

    def consolidate(self, parameters: Tensors, fishers: Tensors, state: Tensors) -> None:
        """Adds a task's information to `state`, and moves the anchors."""
        for name, information in fishers.items():
            now, new = parameters[name].detach(), information / 2
            earlier: Tensor = state.get(f"importance {name}", torch.zeros_like(new))
            if self.decay is None:
                # The tasks' penalties add up to one around their weighted mean, but for a constant.
                anchor = now.lerp(state.get(f"anchor {name}", now), (earlier / (earlier + new)).nan_to_num())
            else:
                anchor, earlier = now.clone(), self.decay * earlier
            state[f"anchor {name}"], state[f"importance {name}"] = anchor, earlier + new

    def fisher_of(self, parameters: Tensors, answers: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
        """`answers` has each sample's logits, as predictions x classes and with their graph, and its labels."""
        return fisher.of_answers(answers, parameters, self.fisher)
