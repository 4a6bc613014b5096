"""The loss that "Large Scale Incremental Learning" and "Maintaining Discrimination and Fairness" train with."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.replay.objectives.base import Objective, require_new_classes
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs
from cl_replay.settings.type_checks import Positive


class BlendedDistillation(Objective):
    """Blends cross-entropy with distillation, which counts for more as the old classes grow in number.

    The loss is `(1 - L) * cross_entropy + L * distillation`, with `L = old / (old + present)`. Here `old` is the
    number of earlier classes, and `present` is the number in the current task, including any that it repeats.
    `distillation` is the cross-entropy to a frozen copy's predictions on the old classes.

    Args:
        temperature: Divides the logits of both networks. The term is not multiplied by its square.
    """

    needs_teacher = needs_old_heads = has_cross_entropy = True

    def __init__(self, temperature: Positive = 2.0) -> None:
        self.temperature = temperature

    def loss(self, batch: Outputs) -> Tensor:
        entropy = cross_entropy(batch.logits, batch.y)
        if batch.teacher is None:
            return entropy
        assert batch.old_heads is not None and batch.teacher.old_heads is not None
        now, before = (each[:, 0] / self.temperature for each in (batch.old_heads, batch.teacher.old_heads))
        network = batch.step.network
        old = network.old_and_new(batch.task)[0].sum().to(entropy.dtype)
        share = old / (old + network.owns[batch.task].sum())
        return (1 - share) * entropy + share * cross_entropy(now, before.softmax(1))

    def check(self, scenario: str) -> None:
        require_new_classes(self, scenario)

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)
