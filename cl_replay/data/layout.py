"""What a network must know of a stream. It travels in checkpoints, so that they load without the data."""

from dataclasses import dataclass
from typing import Any

from cl_replay.data.readers.axes import TOKENS
from cl_replay.data.readers.reading import Form
from cl_replay.data.scales import Scale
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
    heads: list[int] | None = None
    """Each task's head, where several tasks share one in the task scenario."""
    from_benchmark: bool = False
    """If so, a user's own model has the output `c` for the class `c`."""
    is_blurry: bool = False
    axes: str | None = None
    """Those of the source's arrays."""
    scale: dict[str, Any] | None = None
    """The fields of the training set's `Scale`."""
    unpadded_shape: list[int] | None = None
    """Of a sample before `pad_to`."""
    test_transform: list[dict[str, Any]] | None = None
    """What makes a sample of a full-size picture."""
    encoding: dict[str, Any] | None = None
    """What makes a sample of a table's row."""
    task_names: list[str | None] | None = None
    retired: list[int] | None = None
    """The outputs that are never chosen again."""

    @property
    def is_text(self) -> bool:
        return "tokenizer" in (self.encoding or {})

    @property
    def output_count(self) -> int:
        return max(map(max, self.outputs)) + 1

    def sample_form(self) -> Form:
        return Form(self.unpadded_shape or self.shape, self.dtype, self.axes)

    def training_scale(self) -> Scale:
        return Scale(**self.scale) if self.scale else Scale(self.mean, self.std)

    def brightest_pixel(self) -> float:
        """For a backbone that takes pixels from 0 to 1."""
        if self.dtype == "torch.uint8":
            return 255.0
        scale = self.training_scale()
        require(
            scale.low is not None and scale.high is not None and scale.low >= 0 and scale.high <= 1,
            f"a pretrained backbone needs bytes or pixels from 0 to 1, not values from {scale.low} to {scale.high}",
        )
        return 1.0

    def network_arguments(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "outputs": self.outputs,
            "shared_head": self.scenario != "task",
            "mean": self.mean,
            "std": self.std,
            "head_of_task": self.heads,
            "takes_tokens": self.axes == TOKENS,
        }


def shared_heads(tasks: list[Task], scenario: str) -> list[int] | None:
    numbers: dict[int | None, int] = {}
    heads = [numbers.setdefault(task.head, len(numbers)) for task in tasks]
    recur = scenario == "task" and None not in numbers and len(numbers) < len(tasks)
    return heads if recur else None


def assign_outputs(tasks: list[Task], scenario: str) -> list[list[int]]:
    heads = shared_heads(tasks, scenario) or range(len(tasks))
    require(
        len({label for task in tasks for label in task.classes}) > 1,
        "the stream has one class, so any model is always right",
    )
    if scenario != "class":
        choices: dict[int, set[Label]] = {}
        for head, task in zip(heads, tasks, strict=True):
            choices.setdefault(head, set()).update(task.classes)
        require(
            min(map(len, choices.values())) > 1,
            f"a task with one class is always right in the {scenario} scenario: lower data.num_tasks",
        )
    first = set(tasks[0].classes)
    if scenario == "domain" and not tasks[0].name and not any(first & set(task.classes) for task in tasks[1:]):
        # Tasks with classes of their own: each task's j-th class shares output j.
        sizes = [len(task.classes) for task in tasks]
        require(len(set(sizes)) == 1, f"the domain scenario needs as many classes in each task, not {sizes}")
        # A benchmark's classes count by their labels, since the order of its samples means nothing.
        orders = [task.classes if task.head is None else sorted(task.classes) for task in tasks]
        return [[order.index(c) for c in task.classes] for order, task in zip(orders, tasks, strict=True)]
    outputs: dict[tuple[int, Label], int] = {}
    return [
        [outputs.setdefault((head if scenario == "task" else 0, c), len(outputs)) for c in task.classes]
        for head, task in zip(heads, tasks, strict=True)
    ]
