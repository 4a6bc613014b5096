"""Divides a source's rows into tasks, and each task's rows into training rows and held-out rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from more_itertools import all_unique
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.common.seeding import generator
from cl_replay.data.holdout import Holdout
from cl_replay.data.layout import Label
from cl_replay.data.seen import UNSEEN
from cl_replay.data.source import Source
from cl_replay.data.tasks import Samples, Task, grouped
from cl_replay.errors import require

DEFAULT_TASKS = 10


@dataclass(frozen=True)
class Split:
    """Applies these settings of `TaskStream`, which have the same names there."""

    num_tasks: int | None
    kind: str
    classes_per_task: int | list[int] | None
    class_order: Sequence[Label] | None
    tasks: Sequence[Sequence[Label]] | None
    holdout: str | None
    validation: float
    imbalance: float | None
    blurry: float
    seed: int
    first_task: int = 0
    """How many tasks come before these, in an extension."""

    def __post_init__(self) -> None:
        if isinstance(self.classes_per_task, list | tuple) or self.tasks is not None:
            counts = self._listed_counts
            require(self.kind == "split", f"all {self.kind} tasks have the same classes, so they cannot be listed")
            require(
                0 < len(counts) <= MAX_TASKS and all(counts),
                f"data.tasks or data.classes_per_task must list 1 to {MAX_TASKS:,} tasks, each with a class",
            )
            require(
                self.num_tasks in (None, len(counts)),
                f"the classes of {len(counts)} tasks are listed, and data.num_tasks is {self.num_tasks}: "
                "set it to null",
            )
        require(
            not (self.tasks and (self.classes_per_task or self.class_order)),
            "data.tasks names each task's classes: unset data.classes_per_task and data.class_order",
        )

    @property
    def by_classes(self) -> bool:
        """Whether any setting says how classes are divided among tasks."""
        return (
            bool(self.num_tasks or self.classes_per_task or self.class_order or self.tasks) or self.kind != "split"
        )

    @property
    def scenario(self) -> str | None:
        """The default scenario for these tasks, or None to leave the choice to the source."""
        if self.kind != "split":
            return "domain"
        return None if all_unique(chain(*self.tasks or ())) else "class"

    @property
    def _listed_counts(self) -> list[int]:
        listed = self.classes_per_task if isinstance(self.classes_per_task, list | tuple) else ()
        return list(listed or map(len, self.tasks or ()))

    def divide(self, source: Source, earlier_sides: Tensor | int = UNSEEN) -> list[Task]:
        """Returns the tasks. A permuted or rotated stream gets one, from which `Preparation` makes the others.

        Args:
            source: The rows to divide.
            earlier_sides: In an extension, the side that each row had before, as `Seen.sides` gives it.
        """
        tasks = self._by_classes(source) if self.by_classes or not source.tasks else source.tasks
        holdout = Holdout(source, self.holdout, self.seed, self.first_task)
        tasks = holdout.apply(tasks, self.validation, earlier_sides)
        return self._with_long_tail(tasks, source.y, self.imbalance) if self.imbalance else tasks

    def blurred(self, samples: Samples, sizes: list[int]) -> tuple[Samples, list[int]]:
        """Moves the share `blurry` of each task's training samples to the other tasks.

        Returns the samples in their new order, and the new size of each task.
        """
        count, arrivals = len(sizes), torch.repeat_interleave(torch.tensor(sizes))
        require(count > 1, "data.blurry needs two tasks or more")
        leaving = [min(round(self.blurry * size), size - 1) for size in sizes]
        require(any(leaving), f"data.blurry {self.blurry:g} moves no sample of tasks this small: raise it")
        for task, (own, moved) in enumerate(zip(arrivals.split(sizes), leaving, strict=True)):
            rows = torch.randperm(len(own), generator=generator(self.seed, "blurry", task))[:moved]
            own[rows] = (task + 1 + torch.arange(moved) % (count - 1)) % count
        return samples.take(arrivals.argsort(stable=True)), arrivals.bincount().tolist()

    def _by_classes(self, source: Source) -> list[Task]:
        """Gives each task the rows of its classes. A shared class's rows are dealt out to its tasks in turn."""
        groups = [_positions(source, own, "tasks") for own in self.tasks or ()] or self._groups(source)
        rows = grouped(torch.arange(len(source.y)), source.y)
        repeats, turns, tasks = Counter(chain(*groups)), Counter[int](), []
        for group in groups:
            own = [rows[label][turns[label] :: repeats[label]] for label in group]
            tasks.append(Task(torch.cat(own).sort().values, group))
            turns.update(group)
        return tasks

    def _groups(self, source: Source) -> list[list[int]]:
        """Returns the classes of each task."""
        order = torch.randperm(len(source.classes), generator=generator(self.seed, "classes"))
        if self.class_order is not None:
            order = torch.tensor(_positions(source, self.class_order, "class_order"))
        per_task: Any = self.classes_per_task
        if not (sizes := self._listed_counts):
            count = self.num_tasks or max(1, min(DEFAULT_TASKS, len(order) // (per_task or 2)))
            if self.kind != "split" or (self.first_task and not self.num_tasks and not per_task):
                count = 1
            sizes = [per_task or max(1, len(group)) for group in order.tensor_split(count)]
        require(
            sum(sizes) <= len(order),
            f"data.num_tasks and data.classes_per_task: {len(sizes)} tasks need {sum(sizes)} classes, "
            f"but there are only {len(order)}",
        )
        return [group.tolist() for group in order[: sum(sizes)].split(sizes)]

    def _with_long_tail(self, tasks: list[Task], y: Tensor, factor: float) -> list[Task]:
        """Shrinks the classes exponentially, as in "Class-Balanced Loss Based on Effective Number of Samples"."""
        order = dict.fromkeys(label for task in tasks for label in task.classes)
        shares = {label: (1 / factor) ** (n / max(1, len(order) - 1)) for n, label in enumerate(order)}
        rng, stays = generator(self.seed, "imbalance", self.first_task), torch.zeros_like(y).bool()
        for task in tasks:
            for label, rows in zip(task.classes, task.by_class(y), strict=True):
                count = max(1, int(len(rows) * shares[label]))
                stays[rows[torch.randperm(len(rows), generator=rng)[:count]]] = True
        return [task.among(stays) for task in tasks]


def _positions(source: Source, classes: Sequence[Label], setting: str) -> list[int]:
    """Returns the positions of these classes in the source. Each is looked up as a label, and then as a name."""
    labels, positions = list(map(str, source.classes)), []
    for given in map(str, classes):
        known = labels if given in labels else source.names
        require(
            known.count(given) == 1, f"data.{setting}: the source has no class {given}, or several of that name"
        )
        positions.append(known.index(given))
    require(all_unique(positions), f"data.{setting} names a class twice")
    return positions
