"""ER-ACE, from "New Insights on Reducing Abrupt Representation Change in Online Continual Learning"."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.access import Outputs
from cl_replay.replay.objectives.base import Objective, mean_where


class ERACE(Objective):
    """New rows compete only among the classes of the batch's new rows, so they do not push old classes down.

    In a review, and on the first task, it is cross-entropy.
    """

    needs_replay = has_cross_entropy = True

    def loss(self, batch: Outputs) -> Tensor:
        if batch.task == 0:
            return cross_entropy(batch.logits, batch.y)
        new = ~batch.replayed
        present = torch.zeros_like(batch.logits[0]).index_add_(0, batch.y, new.to(batch.logits.dtype)) > 0
        logits = batch.logits.masked_fill(new[:, None] & ~present, -torch.inf)
        entropy = cross_entropy(logits, batch.y, reduction="none")
        terms = 1 + (new.any() & batch.replayed.any())
        return (mean_where(entropy, new) + mean_where(entropy, batch.replayed)) / terms

    def check(self, scenario: str) -> None:
        require(
            scenario == "class",
            f"ERACE shields old classes from new ones, which never compete in the {scenario} scenario: "
            "set data.scenario to class",
        )
