"""One task's samples in memory, and ways to deal samples out anew."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.data import storage
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.permuted_rows import PermutedRows
from cl_replay.data.readers.reading import listed
from cl_replay.data.sources import Label
from cl_replay.errors import require


class Samples(NamedTuple):
    x: Any
    """A tensor, or `VirtualRows`."""
    y: Tensor

    def take(self, rows: Tensor) -> "Samples":
        """By their numbers, or by a mask."""
        rows = rows.nonzero().flatten() if rows.dtype == torch.bool else rows
        return Samples(storage.select(self.x, rows), self.y[rows])

    def relabelled(self, outputs: list[int]) -> "Samples":
        return Samples(self.x, torch.tensor(outputs).to(self.y.device)[self.y])

    def among(self, classes: list[Any]) -> "Samples":
        """Replaces each label by its position in `classes`, which must have it."""
        ordered, positions = torch.tensor(classes).sort()
        return Samples(self.x, positions[torch.searchsorted(ordered, self.y)])

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        xs, y = [part.x for part in parts], torch.cat([part.y for part in parts])
        if isinstance(xs[-1], ImageFiles):
            return Samples(ImageFiles([picture for x in xs for picture in x.pictures], xs[-1].decoder), y)
        if all(isinstance(x, PermutedRows) and x.samples is xs[0].samples for x in xs):
            return Samples(PermutedRows(xs[0].samples, torch.cat([x.orders for x in xs])), y)
        return Samples(storage.join(xs), y)

    def to(self, device: torch.device) -> "Samples":
        return Samples(self.x.to(device), self.y.to(device))


@dataclass
class Task:
    """Labels are positions in `classes`."""

    train: Samples
    test: Samples
    classes: list[Label]
    names: list[str]
    head: int | None = None
    """A benchmark's task label. Tasks that have the same one share a head."""
    name: str | None = None
    ids: list[str] | None = None
    test_ids: list[str] | None = None
    """Of the training and the test samples, where a table names its rows."""


def untested(tasks: list[Task], first: int) -> list[str]:
    """Warnings of the classes and tasks that have no test sample. The tasks count from `first`."""
    empty = [number for number, task in enumerate(tasks, first) if not len(task.test.y)]
    require(len(empty) < len(tasks), "no class has a test sample: add samples, or set data.validation")
    names: dict[str, None] = {}
    for task in tasks:
        tested = set(task.test.y.tolist())
        names |= {name: None for label, name in enumerate(task.names) if label not in tested}
    warnings = [f"No test sample is of the classes {listed(names)}: they are learned, but no accuracy covers them."]
    if empty:
        warnings.append(
            f"Task {listed(empty)} has no test sample, so its accuracy and every mean over it are null, "
            "and from there on nothing is measured inside tasks."
        )
    return warnings if names else []


def hold_out(task: Task, fraction: float, rng: torch.Generator) -> Task:
    """Replace the test set by `fraction` of each class of the training set: at least one, and never all."""
    held = torch.zeros(len(task.train.y), dtype=torch.bool)
    for label in range(len(task.classes)):
        rows = (task.train.y == label).nonzero().flatten()
        count = min(max(1, round(fraction * len(rows))), len(rows) - 1)
        held[rows[torch.randperm(len(rows), generator=rng)[:count]]] = True
    return replace(task, train=task.train.take(~held), test=task.train.take(held))


def blurred(train: Samples, sizes: list[int], share: float, seed: int) -> tuple[Samples, list[int]]:
    """`share` of each task's samples are dealt out in turn to the others. Returns all by arrival, and the sizes."""
    count = len(sizes)
    require(count > 1, "data.blurry needs two tasks or more")
    arrivals = []
    for task, size in enumerate(sizes):
        order = torch.randperm(size, generator=generator(seed, "blurry", task))
        leaving = order[: min(round(share * size), size - 1)]
        arrival = torch.full((size,), task)
        arrival[leaving] = (task + 1 + torch.arange(len(leaving)) % (count - 1)) % count
        arrivals.append(arrival)
    every = torch.cat(arrivals)
    moved = every != torch.repeat_interleave(torch.tensor(sizes))
    require(moved.any(), f"data.blurry {share:g} moves no sample of tasks this small: raise it")
    return train.take(every.argsort(stable=True)), every.bincount().tolist()
