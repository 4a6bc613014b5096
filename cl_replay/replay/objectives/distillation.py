"""The loss of "Learning without Forgetting", with targets that are recorded once before each task."""

from operator import attrgetter

from torch import Tensor
from torch.nn.functional import kl_div

from cl_replay.replay.objectives.base import Penalty
from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.settings.type_checks import NonNegative, Positive


class Distillation(Penalty):
    """Keeps the old heads' predictions close to what they were before the task, on both new and replayed samples.

    The earlier predictions are recorded once, without augmentation. A head that all tasks share counts as one old
    head, restricted to the old classes.

    Args:
        weight: The weight of the KL divergence from the earlier predictions, averaged over rows and old heads.
        temperature: Divides both sets of logits. The divergence is multiplied by its square, to keep its scale.

    Example:
        ```python
        from cl_replay import Finetune
        from cl_replay.replay import Distillation
        from cl_replay.training import Classifier

        model = Classifier(replay=Finetune(), objective=Distillation(weight=1.0, temperature=2.0))
        ```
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
        """Returns the distillation term, for use in your own training loop.

        Args:
            logits: The model's logits, with the classes along the last axis.
            teachers: The earlier model's logits, in the same shape. Classes at `-inf` are ignored.
        """
        before = teachers / self.temperature
        now = (logits / self.temperature).log_softmax(-1).masked_fill(before.isneginf(), 0)
        divergence = kl_div(now, before.softmax(-1), reduction="none").sum(-1)
        return self.weight * self.temperature**2 * divergence.mean()
