"""Which rows of a source make each task: by class, through Avalanche's `nc_benchmark`, or by a column."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.data import TensorDataset

from cl_replay.data.benchmarks import import_avalanche
from cl_replay.data.sources import Label, Source
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require
from cl_replay.limits import MAX_TASKS
from cl_replay.seeding import generator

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
        return _split_by_class(source, [group.tolist() for group in self._groups(order)])

    def _groups(self, order: torch.Tensor) -> Sequence[torch.Tensor]:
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
        ys = source.y_train[trained], source.y_test[tested]
        is_present = torch.cat(ys).bincount() > 0
        labels, local = is_present.nonzero().flatten().tolist(), is_present.cumsum(0) - 1
        parts = Samples(source.x_train[trained], local[ys[0]]), Samples(source.x_test[tested], local[ys[1]])
        classes, names = [source.classes[label] for label in labels], [source.names[label] for label in labels]
        tasks.append(Task(*parts, classes, names, name=name or None))
    return tasks


def _positions(source: Source, class_order: Sequence[Label]) -> list[int]:
    by_label = {str(label): position for position, label in enumerate(source.classes)}
    by_name: dict[str, list[int]] = {}
    for position, name in enumerate(source.names):
        by_name.setdefault(name, []).append(position)
    order = []
    for label in class_order:
        found = [by_label[str(label)]] if str(label) in by_label else by_name.get(str(label), [])
        require(found, f"data.class_order: the source has no class {label!r}; null takes all")
        require(
            len(found) == 1, f"data.class_order: {len(found)} classes are named {label!r}, so give their labels"
        )
        order += found
    require(len(set(order)) == len(order), "data.class_order names a class twice")
    return order


def _split_by_class(source: Source, groups: Sequence[Sequence[int]]) -> list[Task]:
    """One task for each group of class positions."""
    labels = TensorDataset(torch.arange(len(source.y_train)), source.y_train)
    labels.targets = source.y_train.tolist()  # type: ignore[attr-defined]
    benchmark = import_avalanche().benchmarks.nc_benchmark(
        labels,
        labels,  # Avalanche fails on a test set that lacks a class.
        n_experiences=len(groups),
        task_labels=True,
        fixed_class_order=[label for group in groups for label in group],
        per_exp_classes={task: len(group) for task, group in enumerate(groups)},
        class_ids_from_zero_in_each_exp=True,
    )
    local = torch.tensor(benchmark.class_mapping)
    train, test = Samples(source.x_train, local[source.y_train]), Samples(source.x_test, local[source.y_test])
    return [
        Task(
            train.take(torch.tensor(sorted(benchmark.train_exps_patterns_assignment[task]))),
            test.take(torch.isin(source.y_test, torch.tensor(group))),
            [source.classes[label] for label in group],
            [source.names[label] for label in group],
        )
        for task, group in enumerate(groups)
    ]
