"""From "Improving Online Continual Learning Performance and Stability with Temporal Ensembles"."""

from collections.abc import Container
from typing import Annotated

import torch
from torch import nn

from cl_replay.errors import require
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Step, Tensors
from cl_replay.replay.updates.base import Update, move_towards
from cl_replay.settings.type_checks import Range

TOTAL = "total weight"


class WeightAverage(Update):
    """Evaluates and predicts with a moving average of the weights and of BatchNorm's statistics.

    Training is unchanged. The initial weights have no share in the average.

    Args:
        decay: The weights from `k` steps ago count `decay ** k` times as much as the latest.

    Example:
        ```python
        from cl_replay.replay import WeightAverage
        from cl_replay.training import Classifier

        model = Classifier(update=WeightAverage(decay=0.99))
        ```
    """

    def __init__(self, decay: Annotated[float, Range(at_least=0, below=1)] = 0.99) -> None:
        self.decay = decay

    def after_step(self, step: Step) -> None:
        self.follow(step.network, step.state)

    @torch.no_grad()
    def follow(self, model: nn.Module, state: Tensors, left_out: Container[str] = ()) -> None:
        """Moves the average towards the model. In your own training loop, call it after each optimizer step.

        Args:
            model: The model that is being trained.
            state: The dict in which the average is kept. It is changed in place.
            left_out: The names of entries of the model's `state_dict` that are not to be averaged.
        """
        weights = model.state_dict(keep_vars=True).items()
        values = {name: x for name, x in weights if x.is_floating_point() and name not in left_out}
        total = state.setdefault(TOTAL, torch.zeros((), device=next(model.parameters()).device))
        total.mul_(self.decay).add_(1)
        for name in (name for name in values if name not in state):
            # At least float32, or small steps would be rounded away.
            state[name] = values[name].to(torch.promote_types(values[name].dtype, torch.float32), copy=True)
        move_towards([state[name] for name in values], list(values.values()), 1 / total)

    def evaluation_weights(self, state: Tensors) -> Tensors:
        return {name: value for name, value in state.items() if name != TOTAL}

    def check_with(self, others: Combination) -> None:
        others.require_own_weights(self)
        require(
            not others.reestimate_batch_norm,
            "WeightAverage evaluates with its own BatchNorm statistics: turn model.reestimate_batch_norm off",
        )
