"""The loss of "Learning without Forgetting", from answers that are recorded once for each task."""

from operator import attrgetter

from torch import Tensor
from torch.nn.functional import kl_div

from cl_replay.replay.objectives.base import Penalty
from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.settings.type_checks import NonNegative, Positive


class Distillation(Penalty):
    """The old heads keep the answers that they gave before the task, on new and on replayed rows.

    A shared head counts as one old head, with the old classes.

    Args:
        weight: Of the KL divergence from the earlier answers, averaged over rows and old heads.
        temperature: Softens both answers. The divergence is multiplied by its square, which keeps its scale.
    """

    needs_old_heads = True

    def __init__(self, weight: NonNegative = 1.0, temperature: Positive = 2.0) -> None:
        self.weight = weight
        self.temperature = temperature

    def before_task(self, view: View) -> Tensors:
        return {"recorded": view.collect(attrgetter("old_heads"))} if view.learned else {}

    def earlier_answers(self, batch: Outputs) -> Tensor:
        return batch.columns["recorded"]

    def penalty(self, batch: Outputs) -> Tensor | float:
        return 0.0 if batch.old_heads is None else self.penalty_of(batch.old_heads, self.earlier_answers(batch))

    def penalty_of(self, logits: Tensor, teachers: Tensor) -> Tensor:
        """Both have the classes along their last axis."""
        before = teachers / self.temperature
        now = (logits / self.temperature).log_softmax(-1).masked_fill(before.isneginf(), 0)
        divergence = kl_div(now, before.softmax(-1), reduction="none").sum(-1)
        return self.weight * self.temperature**2 * divergence.mean()
