"""Objectives that ask for a record by the flags `stores_logits` and `distils`, in place of making their own."""

from dataclasses import replace

import torch
from torch import Tensor

from cl_replay.replay.access import Outputs, Tensors, View
from cl_replay.replay.objectives.base import Objective
from cl_replay.replay.objectives.der import DERPlusPlus
from cl_replay.replay.objectives.distillation import Distillation


def serve_shorthands(objective: Objective) -> Objective:
    stores = objective.stores_logits or _replaces_loss_of(DERPlusPlus, objective)
    distils = objective.distils or _replaces_loss_of(Distillation, objective)
    return _Served(objective, stores, distils) if stores or distils else objective


def _replaces_loss_of(parent: type[Objective], objective: Objective) -> bool:
    """Such a subclass may read its parent's record by the shorthand's name."""
    return isinstance(objective, parent) and type(objective).loss is not parent.loss


class _Served(Objective):
    def __init__(self, objective: Objective, stores_logits: bool, distils: bool) -> None:
        self.objective = objective
        self.stores_logits, self.distils = stores_logits, distils
        self.needs_old_heads = distils or objective.needs_old_heads
        self.needs_teacher = objective.needs_teacher

    def before_task(self, view: View) -> Tensors:
        columns = self.objective.before_task(view)
        return Distillation().before_task(view) | columns if self.distils else columns

    def on_store(self, view: View) -> Tensors:
        columns = self.objective.on_store(view)
        return DERPlusPlus().on_store(view) | columns if self.stores_logits else columns

    def loss(self, batch: Outputs) -> Tensor:
        stored = batch.columns.get("stored")
        if stored is None and self.stores_logits:
            stored = torch.full_like(batch.logits, -torch.inf)
        return self.objective.loss(replace(batch, stored=stored, recorded=batch.columns.get("recorded")))
