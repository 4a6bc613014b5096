"""The hooks around an optimizer step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cl_replay.replay.part import Part
from cl_replay.replay.parts.access import Step, Tensors


class Update(Part):
    def gradient(self, step: Step) -> None:
        """Change the `grad` of `step.parameters`, before any clipping and the optimizer's step."""

    def after_step(self, step: Step) -> None:
        """Called after the optimizer's step, with gradients off."""

    def evaluation_weights(self, state: Tensors) -> Tensors:
        """Entries of the network's `state_dict` that replace its own when it is evaluated or predicts."""
        return {}


def move_towards(averages: list[Tensor], values: Sequence[Tensor], share: Tensor) -> None:
    """By `share` of the way, in three calls for any number of tensors."""
    moves = torch._foreach_sub(list(values), averages)
    torch._foreach_mul_(moves, share)
    torch._foreach_add_(averages, moves)
