"""Which classes go into which task."""

from collections.abc import Sequence

import torch

from cl_replay.data.sources import Label, Source
from cl_replay.errors import require
from cl_replay.seeding import generator

DEFAULT_TASKS = 10


def class_groups(
    source: Source,
    class_order: Sequence[Label] | None,
    per_task: int | list[int] | None,
    tasks: int | None,
    seed: int,
) -> list[list[int]]:
    """For each task, positions in `source.classes`."""
    if class_order is None:
        order = torch.randperm(len(source.classes), generator=generator(seed, "classes")).tolist()
    else:
        order = _positions(source, class_order)
    if isinstance(per_task, list | tuple):
        needed = sum(per_task)
        require(
            needed <= len(order), f"data.classes_per_task needs {needed} classes, but there are only {len(order)}"
        )
        return [group.tolist() for group in torch.tensor(order[:needed]).split(list(per_task))]
    count = tasks or max(1, min(DEFAULT_TASKS, len(order) // (per_task or 2)))
    needed = count * (per_task or 1)
    require(
        needed <= len(order),
        f"data.num_tasks: {count} tasks need {needed} classes, but there are only {len(order)}",
    )
    used = order[:needed] if per_task else order
    return [group.tolist() for group in torch.tensor(used).tensor_split(count)]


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
