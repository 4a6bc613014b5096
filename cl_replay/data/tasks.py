"""One task's samples in memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.sources import Label
from cl_replay.errors import require


class Samples(NamedTuple):
    x: Tensor
    y: Tensor

    def take(self, rows: Tensor) -> "Samples":
        """By their numbers, or by a mask."""
        rows = rows.nonzero().flatten() if rows.dtype == torch.bool else rows
        return Samples(storage.select(self.x, rows), self.y[rows])


@dataclass
class Task:
    """Labels are positions in `classes`."""

    train: Samples
    test: Samples
    classes: list[Label]
    names: list[str]
    head: int | None = None
    """A benchmark's task label. Tasks that have the same one share a head."""


def hold_out(task: Task, fraction: float, rng: torch.Generator) -> Task:
    """Replace the test set by `fraction` of each class of the training set, at least one sample of each."""
    held = torch.zeros(len(task.train.y), dtype=torch.bool)
    for label, name in enumerate(task.names):
        rows = (task.train.y == label).nonzero().flatten()
        require(len(rows) > 1, f"data.validation: class {name} has one sample, so none can be held out")
        count = min(max(1, round(fraction * len(rows))), len(rows) - 1)
        held[rows[torch.randperm(len(rows), generator=rng)[:count]]] = True
    return replace(task, train=task.train.take(~held), test=task.train.take(held))
