"""The loss of "Learning without Forgetting" with a frozen teacher, as in "End-to-End Incremental Learning"."""

from torch import Tensor

from cl_replay.replay.objectives.distillation import Distillation
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Tensors, View


class LiveDistillation(Distillation):
    """Like `Distillation`, but the targets come from a frozen copy of the network that sees each augmented batch.

    Prefer it when the data is augmented. It costs one more forward pass in each step.

    Args:
        weight: The weight of the KL divergence from the copy's predictions, averaged over rows and old heads.
        temperature: Divides both sets of logits. The divergence is multiplied by its square, to keep its scale.
    """

    needs_teacher = True

    def before_task(self, view: View) -> Tensors:
        return {}

    def earlier_answers(self, batch: Outputs) -> Tensor:
        assert batch.teacher is not None and batch.teacher.old_heads is not None
        return batch.teacher.old_heads

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)
