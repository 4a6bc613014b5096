"""Tasks as row numbers of a source, and samples with their labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.permuted_rows import PermutedRows


@dataclass
class Task:
    """One task, as row numbers of a source. All rows start in `train`, and `Holdout` moves some to `test`."""

    train: Tensor
    classes: list[int]
    """The task's classes, as positions among the source's classes."""
    name: str | None = None
    head: int | None = None
    """A benchmark's task label. Tasks that have the same one share a head."""
    test: Tensor = field(default_factory=lambda: torch.arange(0))
    next: Tensor | None = None
    """The rows on which the task is scored before it is trained. With None, those are `test`."""

    def among(self, is_used: Tensor) -> "Task":
        """Returns the task with only those training rows for which the mask `is_used` is true."""
        return replace(self, train=self.train[is_used[self.train]])

    def by_class(self, y: Tensor) -> tuple[Tensor, ...]:
        """Returns the training rows of each class. `y` has the labels of the whole source."""
        return grouped(self.train, positions_in(self.classes, y[self.train]), len(self.classes))


@dataclass
class Samples:
    """Inputs with their labels. It unpacks as `x, y = samples`."""

    x: Any
    """A tensor, or `VirtualRows`."""
    y: Tensor
    ids: Any = None
    """An array with each row's `data.id`, or an empty string for a row that has none."""

    def __post_init__(self) -> None:
        self.ids = np.full(len(self.y), "", object) if self.ids is None else self.ids

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))

    def take(self, rows: Tensor) -> "Samples":
        """Returns the rows that are given by their numbers or by a mask."""
        rows = torch.arange(len(self.y))[rows]
        return Samples(storage.select(self.x, rows), self.y[rows], self.ids[rows.numpy()])

    def divided(self, sizes: list[int]) -> list["Samples"]:
        """Splits the samples into parts of these sizes, without copying them."""
        ids = np.split(self.ids, np.cumsum(sizes)[:-1])
        return list(map(Samples, storage.divide(self.x, sizes), self.y.split(sizes), ids))

    def relabelled(self, labels: list[int]) -> "Samples":
        """Returns the samples with each label `y` replaced by `labels[y]`."""
        return replace(self, y=self.y.new_tensor(labels)[self.y])

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        xs = [part.x for part in parts]
        x: Any
        if isinstance(xs[-1], ImageFiles):
            x = ImageFiles([picture for x in xs for picture in x.pictures], xs[-1].decoder)
        elif all(isinstance(x, PermutedRows) and x.samples is xs[0].samples for x in xs):
            x = PermutedRows(xs[0].samples, torch.cat([x.orders for x in xs]))
        else:
            x = storage.join(xs)
        return Samples(x, torch.cat([part.y for part in parts]), np.concatenate([part.ids for part in parts]))


def positions_in(classes: list[int], y: Tensor) -> Tensor:
    """Returns each label's position in `classes`, which must contain it."""
    ordered, positions = torch.tensor(classes).sort()
    return positions[torch.searchsorted(ordered, y)]


def grouped(rows: Tensor, groups: Tensor, count: int = 0) -> tuple[Tensor, ...]:
    """Returns the rows of group 0, of group 1 and so on. The rows of a group keep their order."""
    return rows[groups.argsort(stable=True)].split(groups.bincount(minlength=count).tolist())


def every_fifth(rows: Tensor) -> Tensor:
    """Returns every fifth row. Of two to four rows it returns the last, and of a single row none."""
    return rows[min(4, len(rows) - 1) :: 5] if len(rows) > 1 else rows[:0]
