"""ER-ACE, from "New Insights on Reducing Abrupt Representation Change in Online Continual Learning"."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective, labels_of, mean_where, require_new_classes
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Tensors, View


class ERACE(Objective):
    """ER-ACE, which keeps new samples from pushing down the logits of old classes.

    New rows compete only among their own classes and unseen ones, while replayed rows compete among all classes. In
    a review, and during the first task, it is plain cross-entropy. It needs the class scenario.
    """

    needs_replay = has_cross_entropy = True

    def before_task(self, view: View) -> Tensors:
        labels = labels_of(view)
        view.state["seen"] = torch.cat([view.state.get("seen", labels[:0]), labels]).unique()
        return {}

    def loss(self, batch: Outputs) -> Tensor:
        if batch.task == 0:
            return cross_entropy(batch.logits, batch.y)
        new = ~batch.replayed
        closed = torch.zeros_like(batch.logits[0]).index_add_(0, batch.y, new.to(batch.logits.dtype)) == 0
        if batch.step and "seen" in batch.step.state:
            closed &= torch.zeros_like(closed).index_fill_(0, batch.step.state["seen"], True)
        logits = batch.logits.masked_fill(new[:, None] & closed, -torch.inf)
        entropy = cross_entropy(logits, batch.y, reduction="none")
        terms = 1 + (new.any() & batch.replayed.any())
        return (mean_where(entropy, new) + mean_where(entropy, batch.replayed)) / terms

    def check_with(self, others: Combination) -> None:
        require(
            others.opens_all or others.is_online or 1 not in others.classes[1:],
            "ERACE would never learn a task of one class: set model.outputs to all, or use an online buffer",
        )

    def notes(self, others: Combination) -> list[str]:
        if others.is_online or others.classes[1:][-1:] != [1]:
            return []
        return ["With ERACE, the last task's one class has no unseen one to be learned against."]

    def check(self, scenario: str) -> None:
        require_new_classes(self, scenario)
