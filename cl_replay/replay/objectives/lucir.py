"""From "Learning a Unified Classifier Incrementally via Rebalancing"."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective, mean_where, require_new_classes
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Step, Tensors, View
from cl_replay.replay.readouts.nearest_mean import mean_directions
from cl_replay.replay.updates.base import Update
from cl_replay.settings.type_checks import NonNegative, PositiveInt, Range


class LUCIR(Objective, Update):
    """LUCIR, which adds feature distillation and a ranking loss to the cross-entropy of a cosine head.

    The head's new rows start as their classes' mean features, and its old rows are not trained.

    Args:
        weight: The weight of the feature distillation. It is multiplied by the square root of the number of old
            classes divided by the number of new ones.
        margin: How far an old sample's cosine to its own class should exceed its cosines to the new classes.
        negatives: How many of the closest new classes the ranking loss counts.

    Example:
        ```python
        from cl_replay.models import Cosine
        from cl_replay.replay import Herding, LUCIR
        from cl_replay.training import Classifier

        model = Classifier(buffer=Herding(2000), objective=LUCIR(), head=Cosine())
        ```
    """

    needs_teacher = has_cross_entropy = True

    def __init__(
        self,
        weight: NonNegative = 5.0,
        margin: Annotated[float, Range(at_least=0, at_most=2)] = 0.5,
        negatives: PositiveInt = 2,
    ) -> None:
        self.weight, self.margin, self.negatives = weight, margin, negatives

    def before_task(self, view: View) -> Tensors:
        if view.learned:
            (old, new), rows = view.network.old_and_new(view.task), view.network.heads.weight
            rows[new] = mean_directions(view.only("new"))[new].to(rows.dtype) * rows[old].norm(dim=1).mean()
            view.state["fixed heads.weight"] = rows.clone()
        return {}

    def loss(self, batch: Outputs) -> Tensor:
        entropy, network = cross_entropy(batch.logits, batch.y), batch.step.network
        if batch.teacher is None:
            return entropy
        old, new = network.old_and_new(batch.task)
        drift = (1 - cosine_similarity(batch.features, batch.teacher.features)).mean()
        cosines = normalize(batch.features) @ normalize(network.heads.weight).T
        rivals = cosines.masked_fill(~new, -torch.inf).topk(min(self.negatives, len(new))).values
        shortfall = (self.margin - cosines.gather(1, batch.y[:, None]) + rivals).relu()
        ranking = mean_where(shortfall, old[batch.y, None] & rivals.isfinite())
        return entropy + self.weight * (old.sum() / new.sum().clamp_min(1)).sqrt() * drift + ranking

    def after_step(self, step: Step) -> None:
        if step.task:
            rows, old = step.network.heads.weight, step.network.old_and_new(step.task)[0]
            rows.copy_(torch.where(old[:, None], step.state["fixed heads.weight"], rows))

    def check(self, scenario: str) -> None:
        require_new_classes(self, scenario)

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)
        require(others.head == "Cosine", "LUCIR compares cosines: set model.head to Cosine")
