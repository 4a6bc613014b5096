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
    """Elastic weight consolidation, which holds the parameters that mattered for earlier tasks near their old
    values.

    For each earlier task, the penalty is `weight / 2 * sum(fisher_information * (parameter - anchor) ** 2)`, where
    `anchor` is the parameter's value at the end of that task.

    Args:
        weight: The strength of the penalty. It needs tuning.
        decay: Set this for online EWC, which has a single anchor and multiplies the earlier information by `decay`
            after each task. By default every task keeps its own anchor.
        fisher: The label with which the Fisher information is computed. `sampled` draws it from the network's
            prediction, `empirical` takes the true label, and `weighted` weights the true label by its probability.

    Example:
        ```python
        from cl_replay import Finetune
        from cl_replay.replay import EWC
        from cl_replay.training import Classifier

        model = Classifier(replay=Finetune(), objective=EWC(weight=100.0))
        ```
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
        """Adds a finished task to the penalty. In your own training loop, call it after each task.

        Args:
            parameters: The model's parameters, by name.
            fishers: The task's Fisher information, as `fisher_of` returns it.
            state: The dict in which the importances and anchors are kept. It is changed in place.
        """
        for name, information in fishers.items():
            now, new = parameters[name].detach(), information / 2
            earlier: Tensor = state.get(f"importance {name}", torch.zeros_like(new))
            if self.decay is None:
                # Up to a constant, the tasks' penalties sum to a single one around their anchors' weighted mean.
                anchor = now.lerp(state.get(f"anchor {name}", now), (earlier / (earlier + new)).nan_to_num())
            else:
                anchor, earlier = now.clone(), self.decay * earlier
            state[f"anchor {name}"], state[f"importance {name}"] = anchor, earlier + new

    def fisher_of(self, parameters: Tensors, answers: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
        """Returns the Fisher information of each parameter, for use in your own training loop.

        Args:
            parameters: The model's parameters, by name.
            answers: A pair of logits and labels for each sample. The logits have the shape (predictions, classes),
                and must have been computed with gradients on.
        """
        return fisher.of_answers(answers, parameters, self.fisher)
