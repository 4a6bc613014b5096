"""The loss of "Learning without Forgetting" with a frozen teacher, as in "End-to-End Incremental Learning"."""

from torch import Tensor

from cl_replay.replay.objectives.distillation import Distillation
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Tensors, View


class LiveDistillation(Distillation):
    """`Distillation`, but a frozen copy of the network answers each batch, so it sees the same augmentation."""

    needs_teacher = True

    def before_task(self, view: View) -> Tensors:
        return {}

    def earlier_answers(self, batch: Outputs) -> Tensor:
        assert batch.teacher is not None and batch.teacher.old_heads is not None
        return batch.teacher.old_heads

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)
