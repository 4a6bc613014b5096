"""What a network must know of a stream. It travels in checkpoints, so that they load without the data."""

from dataclasses import dataclass

from cl_replay.data.sources import Label
from cl_replay.data.tasks import Task
from cl_replay.errors import require


@dataclass
class Layout:
    """`outputs[t][j]` is the network output that stands for `classes[t][j]`, named `names[t][j]`."""

    shape: list[int]
    dtype: str
    scenario: str
    outputs: list[list[int]]
    classes: list[list[Label]]
    names: list[list[str]]
    mean: list[float]
    std: list[float]


def assign_outputs(tasks: list[Task], scenario: str) -> list[list[int]]:
    if scenario != "class":
        require(
            min(len(task.classes) for task in tasks) > 1,
            f"a task with one class is always right in the {scenario} scenario: lower data.num_tasks",
        )
    first = set(tasks[0].classes)
    if scenario == "domain" and not any(first & set(task.classes) for task in tasks[1:]):
        # Tasks with classes of their own: each task's j-th class shares output j.
        sizes = [len(task.classes) for task in tasks]
        require(len(set(sizes)) == 1, f"the domain scenario needs as many classes in each task, not {sizes}")
        return [list(range(size)) for size in sizes]
    outputs: dict[tuple[int, Label], int] = {}
    return [
        [outputs.setdefault((number if scenario == "task" else 0, c), len(outputs)) for c in task.classes]
        for number, task in enumerate(tasks)
    ]
