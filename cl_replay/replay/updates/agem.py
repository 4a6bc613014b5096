"""A-GEM, from "Efficient Lifelong Learning with A-GEM"."""

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.access import Step
from cl_replay.replay.part import Combination
from cl_replay.replay.updates.base import Update


class AGEM(Update):
    """Removes the part of the gradient that would raise the loss on a draw from the memory.

    Args:
        samples: How many to draw in each step.
    """

    def __init__(self, samples: int = 256) -> None:
        require(samples > 0, f"update.samples must be above 0, not {samples}")
        self.samples = samples

    def gradient(self, step: Step) -> None:
        if step.is_review or not step.memory_size:
            return
        reference = step.gradient(step.draw(self.samples))
        gradient = [torch.zeros_like(p) if p.grad is None else p.grad for p in step.parameters]
        conflict = _dot(gradient, reference).clamp_max(0)
        scale = conflict / _dot(reference, reference).clamp_min(1e-30)
        torch._foreach_sub_(gradient, torch._foreach_mul(reference, scale))
        for parameter, own in zip(step.parameters, gradient, strict=True):
            parameter.grad = own

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)

    def notes(self, others: Combination) -> list[str]:
        notes = []
        if others.strategy.replays:
            notes.append("This is A-GEM on top of replay. The published method is model.replay Finetune.")
        if others.learning.momentum or others.learning.optimizer.lower() != "sgd":
            notes.append("A-GEM was published with plain SGD. Momentum or Adam can undo its projection.")
        return notes


def _dot(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return torch.stack([product.sum() for product in torch._foreach_mul(first, second)]).sum()
