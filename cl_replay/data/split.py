"""Which rows of a source make each task, and which of those are trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.common.seeding import generator
from cl_replay.data.holdout import Holdout
from cl_replay.data.layout import Label
from cl_replay.data.source import Source
from cl_replay.data.tasks import Task, grouped
from cl_replay.errors import require

DEFAULT_TASKS = 10


@dataclass(frozen=True)
class Split:
    """The settings of `TaskStream` with these names."""

    num_tasks: int | None = None
    kind: str = "split"
    classes_per_task: int | list[int] | None = None
    class_order: Sequence[Label] | None = None
    tasks: Sequence[Sequence[Label]] | None = None
    holdout: str | None = None
    validation: float = 0.0
    imbalance: float | None = None
    blurry: float = 0.0
    seed: int = 0
    first_task: int = 0
    """How many tasks come before these, in an extension."""

    def __post_init__(self) -> None:
        counts = self._listed_counts or [self.classes_per_task]
        require(all(x is None or x > 0 for x in counts), f"data.classes_per_task must be above 0, not {counts}")
        count = len(self._listed_counts) if self.num_tasks is None else self.num_tasks
        require(count <= MAX_TASKS, f"data.num_tasks may be at most {MAX_TASKS:,}, not {count}")
        require(self.num_tasks is None or count > 0, f"data.num_tasks must be above 0, not {count}")
        if isinstance(self.classes_per_task, list | tuple) or self.tasks is not None:
            require(self.kind == "split", f"all {self.kind} tasks have the same classes, so they cannot be listed")
            require(0 < len(self._listed_counts) == count, "list the classes of as many tasks as data.num_tasks")
        require(
            not (self.tasks and (self.classes_per_task or self.class_order)),
            "data.tasks names each task's classes: unset data.classes_per_task and data.class_order",
        )
        for name, share in (("validation", self.validation), ("blurry", self.blurry)):
            require(0 <= share < 1, f"data.{name} is a share from 0 to below 1, not {share}")
        require(self.imbalance is None or self.imbalance >= 1, "data.imbalance is a factor of 1 or more")

    @property
    def by_classes(self) -> bool:
        """Whether any setting says how classes are divided among tasks."""
        return (
            bool(self.num_tasks or self.classes_per_task or self.class_order or self.tasks) or self.kind != "split"
        )

    @property
    def repeats(self) -> bool:
        """Whether a class comes in several tasks."""
        return len(set(chain(*self.tasks or ()))) < sum(map(len, self.tasks or ()))

    @property
    def _listed_counts(self) -> list[int]:
        listed = self.classes_per_task if isinstance(self.classes_per_task, list | tuple) else ()
        return list(listed or map(len, self.tasks or ()))

    def divide(self, source: Source, earlier_sides: Tensor | None = None) -> list[Task]:
        """A permuted or rotated stream gets one task, of which the others are variations.

        Args:
            earlier_sides: In an extension, what `Seen.sides` says of each row.
        """
        tasks = self._by_classes(source) if self.by_classes or not source.tasks else source.tasks
        holdout = Holdout(source, tasks, self.holdout, self.seed, self.first_task)
        tasks = holdout.apply(self.validation, earlier_sides)
        return self._with_long_tail(tasks, source.y) if self.imbalance else tasks

    def arrivals(self, sizes: list[int]) -> Tensor:
        """In a blurry stream, the task in which each training row arrives. Some are dealt out to the others."""
        count, arrivals = len(sizes), []
        require(count > 1, "data.blurry needs two tasks or more")
        leaving = [min(round(self.blurry * size), size - 1) for size in sizes]
        require(any(leaving), f"data.blurry {self.blurry:g} moves no sample of tasks this small: raise it")
        for task, (size, moved) in enumerate(zip(sizes, leaving, strict=True)):
            rows = torch.randperm(size, generator=generator(self.seed, "blurry", task))[:moved]
            others = (task + 1 + torch.arange(moved) % (count - 1)) % count
            arrivals.append(torch.full((size,), task).index_copy(0, rows, others))
        return torch.cat(arrivals)

    def _by_classes(self, source: Source) -> list[Task]:
        """A class that several tasks have gives its rows to them in turn."""
        groups = [_positions(source, own, "tasks") for own in self.tasks or ()] or self._groups(source)
        rows = grouped(torch.arange(len(source.y)), source.y)
        repeats, turns, tasks = Counter(chain(*groups)), Counter[int](), []
        for group in groups:
            own = [rows[label][turns[label] :: repeats[label]] for label in group]
            tasks.append(Task(torch.cat(own).sort().values, group))
            turns.update(group)
        return tasks

    def _groups(self, source: Source) -> list[list[int]]:
        order = torch.randperm(len(source.classes), generator=generator(self.seed, "classes"))
        if self.class_order is not None:
            order = torch.tensor(_positions(source, self.class_order, "class_order"))
        per_task, count = self.classes_per_task, self.num_tasks
        if self.kind != "split" or (self.first_task and not count and not per_task):
            count = 1
        if not (sizes := self._listed_counts):
            assert not isinstance(per_task, list)
            count = count or max(1, min(DEFAULT_TASKS, len(order) // (per_task or 2)))
            sizes = [per_task or max(1, len(group)) for group in order.tensor_split(count)]
        require(
            sum(sizes) <= len(order),
            f"data.num_tasks and data.classes_per_task: {len(sizes)} tasks need {sum(sizes)} classes, "
            f"but there are only {len(order)}",
        )
        return [group.tolist() for group in order[: sum(sizes)].split(sizes)]

    def _with_long_tail(self, tasks: list[Task], y: Tensor) -> list[Task]:
        """As in "Class-Balanced Loss Based on Effective Number of Samples"."""
        order = list(dict.fromkeys(label for task in tasks for label in task.classes))
        shares = {
            label: (1 / (self.imbalance or 1)) ** (n / max(1, len(order) - 1)) for n, label in enumerate(order)
        }
        rng, stays = generator(self.seed, "imbalance", self.first_task), torch.zeros(len(y), dtype=torch.bool)
        for task in tasks:
            for label, rows in zip(task.classes, task.by_class(y), strict=True):
                stays[rows[torch.randperm(len(rows), generator=rng)[: max(1, int(len(rows) * shares[label]))]]] = (
                    True
                )
        return [task.among(stays) for task in tasks]


def _positions(source: Source, classes: Sequence[Label], setting: str) -> list[int]:
    """Of classes that are given by their labels, or else by their names."""
    known = {
        name: position for position, name in chain(enumerate(source.names), enumerate(map(str, source.classes)))
    }
    for given in map(str, classes):
        require(given in known, f"data.{setting}: the source has no class {given}")
        is_clear = source.names.count(given) < 2 or given in map(str, source.classes)
        require(is_clear, f"data.{setting}: several classes are named {given!r}, so give their labels")
    positions = [known[str(given)] for given in classes]
    require(len(set(positions)) == len(positions), f"data.{setting} names a class twice")
    return positions
