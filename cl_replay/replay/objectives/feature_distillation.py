"""The less-forget constraint of "Learning a Unified Classifier Incrementally via Rebalancing"."""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Penalty
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs
from cl_replay.settings.type_checks import NonNegative


class FeatureDistillation(Penalty):
    """Keeps each sample's features pointing in the direction that they had before the task.

    Args:
        weight: The weight of one minus the cosine between the present and the earlier features, averaged over rows.
    """

    needs_teacher = needs_features = True

    def __init__(self, weight: NonNegative = 1.0) -> None:
        self.weight = weight

    def penalty(self, batch: Outputs) -> Tensor | float:
        if batch.teacher is None:
            return 0.0
        return self.weight * (1 - cosine_similarity(batch.features, batch.teacher.features)).mean()

    def check_with(self, others: Combination) -> None:
        require(
            not others.freeze_backbone,
            "FeatureDistillation has no effect, because a frozen backbone's features cannot change",
        )
        others.require_learning_in_turn(self)
