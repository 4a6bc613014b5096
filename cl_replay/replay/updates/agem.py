"""A-GEM, from "Efficient Lifelong Learning with A-GEM"."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Step
from cl_replay.replay.updates.base import Update
from cl_replay.settings.type_checks import PositiveInt


class AGEM(Update):
    """A-GEM, which removes the part of the gradient that would raise the loss on samples from the memory.

    Args:
        samples: How many samples to draw from the memory in each step.
        projects: With `step`, the optimizer's step is projected as well as the gradient, because momentum or Adam
            would undo the first projection. With `gradient`, only the gradient is. For plain SGD, which the paper
            uses, the two are the same.

    Example:
        ```python
        from cl_replay import Finetune
        from cl_replay.replay import AGEM
        from cl_replay.training import Classifier

        model = Classifier(replay=Finetune(), update=AGEM(samples=256))
        ```
    """

    def __init__(self, samples: PositiveInt = 256, projects: Literal["step", "gradient"] = "step") -> None:
        self.samples, self.projects = samples, projects

    def gradient(self, step: Step) -> None:
        if step.is_review or not step.memory_size:
            return
        reference = step.gradient(step.draw(self.samples))
        gradient = [torch.zeros_like(p) if p.grad is None else p.grad for p in step.parameters]
        torch._foreach_sub_(gradient, _conflicting_part(gradient, reference))
        for parameter, projected in zip(step.parameters, gradient, strict=True):
            parameter.grad = projected
        if self.projects == "step":
            for number, (parameter, direction) in enumerate(zip(step.parameters, reference, strict=True)):
                step.state[f"before {number}"] = torch.stack([parameter.detach(), direction])

    def after_step(self, step: Step) -> None:
        if step.state:
            before, reference = zip(*step.state.values(), strict=True)
            step.state.clear()
            descent = torch._foreach_sub(before, [*step.parameters])
            torch._foreach_add_([*step.parameters], _conflicting_part(descent, reference))

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)

    def notes(self, others: Combination) -> list[str]:
        note = "This is A-GEM on top of replay. The published method is model.replay Finetune."
        return [note] if others.strategy.replays else []


def _conflicting_part(descent: Sequence[Tensor], reference: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The part of `descent` along `reference`, if it points against it."""
    scale = _dot(descent, reference).clamp_max(0) / _dot(reference, reference).clamp_min(1e-30)
    return torch._foreach_mul(list(reference), scale)


def _dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    return torch.stack([product.sum() for product in torch._foreach_mul(list(first), list(second))]).sum()
