"""Which rows of a source make each task: by class, or by a column."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.common.seeding import generator
from cl_replay.data.sources import Label, Source
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require

DEFAULT_TASKS = 10


@dataclass
class ClassSplitter:
    """The settings of `TaskStream` with these names. All kinds but `split` start from one task."""

    kind: str
    num_tasks: int | None
    classes_per_task: int | list[int] | None
    class_order: Sequence[Label] | None
    seed: int

    def __post_init__(self) -> None:
        tasks, fewest = self.num_tasks, self.classes_per_task
        if isinstance(fewest, list | tuple):
            listed, kind = len(fewest), self.kind
            require(0 < listed <= MAX_TASKS, f"data.classes_per_task must list 1 to {MAX_TASKS:,} tasks")
            require(kind == "split", f"data.classes_per_task: all {kind} tasks have the same, so give one number")
            require(
                tasks in (None, listed),
                f"data.classes_per_task lists {listed} tasks, but data.num_tasks is {tasks}",
            )
            fewest = min(fewest)
        for name, count in (("num_tasks", tasks), ("classes_per_task", fewest)):
            require(count is None or count > 0, f"data.{name} must be above 0, not {count}")
        require((tasks or 0) <= MAX_TASKS, f"data.num_tasks may be at most {MAX_TASKS:,}, not {tasks}")

    def split(self, source: Source) -> list[Task]:
        if self.class_order is None:
            order = torch.randperm(len(source.classes), generator=generator(self.seed, "classes"))
        else:
            order = torch.tensor(_positions(source, self.class_order))
        return [
            _task(source, group, torch.isin(source.y_train, group), torch.isin(source.y_test, group))
            for group in self._groups(order)
        ]

    def _groups(self, order: Tensor) -> Sequence[Tensor]:
        per_task, too_few = self.classes_per_task, f"classes, but there are only {len(order)}"
        if isinstance(per_task, list | tuple):
            require(sum(per_task) <= len(order), f"data.classes_per_task needs {sum(per_task)} {too_few}")
            return order[: sum(per_task)].split(list(per_task))
        by_default = max(1, min(DEFAULT_TASKS, len(order) // (per_task or 2)))
        count = (self.num_tasks or by_default) if self.kind == "split" else 1
        needed = count * (per_task or 1)
        settings = "data.num_tasks and data.classes_per_task" if per_task else "data.num_tasks"
        require(needed <= len(order), f"{settings}: {count} tasks need {needed} {too_few}")
        return (order[:needed] if per_task else order).tensor_split(count)


def split_by_column(source: Source) -> list[Task]:
    """Each task has the classes of its own rows, so they may recur, and new ones may come at any time."""
    count, tasks = len(source.task_names), []
    train, test = (
        (own + 1).argsort(stable=True).split((own + 1).bincount(minlength=count + 1).tolist())[1:]
        for own in source.tasks
    )
    for name, trained, tested in zip(source.task_names, train, test, strict=True):
        labels = torch.cat([source.y_train[trained], source.y_test[tested]]).unique()
        tasks.append(_task(source, labels, trained, tested, name or None))
    return tasks


def _task(source: Source, classes: Tensor, trained: Tensor, tested: Tensor, name: str | None = None) -> Task:
    """Makes a task of some training and test rows, whose labels are all among `classes`."""
    labels = classes.tolist()
    return Task(
        Samples(source.x_train, source.y_train).take(trained).among(labels),
        Samples(source.x_test, source.y_test).take(tested).among(labels),
        [source.classes[label] for label in labels],
        [source.names[label] for label in labels],
        name=name,
    )


def _positions(source: Source, class_order: Sequence[Label]) -> list[int]:
    by_label = {str(label): position for position, label in enumerate(source.classes)}
    order = []
    for given in map(str, class_order):
        count = 1 if given in by_label else source.names.count(given)
        require(count, f"data.class_order: the source has no class {given}; null takes all")
        require(count == 1, f"data.class_order: {count} classes are named {given!r}, so give their labels")
        order.append(by_label[given] if given in by_label else source.names.index(given))
    require(len(set(order)) == len(order), "data.class_order names a class twice")
    return order
