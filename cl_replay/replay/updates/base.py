"""The hooks around an optimizer step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cl_replay.replay.part import Part
from cl_replay.replay.parts.access import Step, Tensors


class Update(Part):
    """The base class of parts that change the gradient or the weights in each step.

    Use it too for a part that needs only the hooks of `Part`.

    Example:
        ```python
        from cl_replay.replay import Update


        class ClampWeights(Update):
            def after_step(self, step):
                for parameter in step.parameters:
                    parameter.clamp_(-1, 1)
        ```
    """

    def gradient(self, step: Step) -> None:
        """Runs after the backward pass, before any gradient clipping and the optimizer's step.

        Args:
            step: The current step. You may change the `grad` of `step.parameters`.
        """

    def after_step(self, step: Step) -> None:
        """Runs after the optimizer's step, with gradients off.

        Args:
            step: The current step.
        """

    def evaluation_weights(self, state: Tensors) -> Tensors:
        """Returns entries of the network's `state_dict` to use in place of the trained ones in evaluation and
        prediction.

        Args:
            state: The part's state, which is the same dict as `step.state`.
        """
        return {}


def move_towards(averages: list[Tensor], values: Sequence[Tensor], share: Tensor) -> None:
    """Moves each average in place by `share` of the way to its value."""
    moves = torch._foreach_sub(list(values), averages)
    torch._foreach_mul_(moves, share)
    torch._foreach_add_(averages, moves)
