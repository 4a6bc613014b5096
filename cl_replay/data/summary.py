"""What was read of a source, as it is printed before training and kept in the results."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from cl_replay.common.files import printable
from cl_replay.data.readers.reading import Raw, listed
from cl_replay.data.scales import Scale

AXIS_NAMES = {1: "features", 2: "channels x steps", 3: "channels x height x width"}


class Remarks(Protocol):
    """Where a reader leaves what the user should know."""

    left_out: list[str]
    notes: list[str]
    warnings: list[str]


@dataclass
class Summary:
    splits: dict[str, dict[str, Any]]
    """For `train` and `test`: its `name` in the source, and its number of `samples` there."""
    classes: int
    first_classes: list[str]
    axes: str | None
    left_out: list[str]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    range: list[float | None] = field(default_factory=list)
    used: dict[str, int] = field(default_factory=dict)
    """How many `tasks`, `classes`, and `train` and `test` samples the stream has."""

    @classmethod
    def of(
        cls, names: list[str], sizes: Iterable[int], classes: list[str], axes: str | None, raw: Raw
    ) -> "Summary":
        roles = zip(("train", "test"), names, sizes, strict=True)
        splits = {role: {"name": name, "samples": size} for role, name, size in roles}
        return cls(splits, len(classes), classes[:10], axes, raw.left_out, raw.notes, raw.warnings)

    def describe_stream(self, tasks: list[Any], scale: Scale, axes: str | None) -> None:
        first = tasks[0].train.x
        self.shape, self.dtype = list(first.shape[1:]), str(first.dtype).removeprefix("torch.")
        self.range, self.axes = [scale.low, scale.high], axes or self.axes
        self.used = {
            "tasks": len(tasks),
            "classes": len({label for task in tasks for label in task.classes}),
            "train": sum(len(task.train.y) for task in tasks),
            "test": sum(len(task.test.y) for task in tasks),
        }

    def text(self, scenario: str, evaluated_on: str) -> str:
        train, test, used = self.splits["train"], self.splits["test"], self.used
        more = ", ..." if self.classes > len(self.first_classes) else ""
        meaning = "tokens" if self.axes == "NT" else AXIS_NAMES.get(len(self.shape), "values")
        lines = [
            f"Read {train['samples']:,} training samples ({train['name']}) "
            f"and {test['samples']:,} test samples ({test['name']}).",
            f"  classes: {self.classes:,} ({listed(self.first_classes, 10)}{more})",
            f"  samples: {' x '.join(map(str, self.shape))} ({meaning}), {self.dtype}, "
            f"from {self.range[0]:.6g} to {self.range[1]:.6g}",
            f"  stream: {used['tasks']:,} {'task' if used['tasks'] == 1 else 'tasks'} in the {scenario} scenario, "
            f"with {used['classes']:,} classes, "
            f"{used['train']:,} training and {used['test']:,} {evaluated_on} samples",
        ]
        if self.left_out:
            more = f"; and {len(self.left_out) - 10:,} more" if len(self.left_out) > 10 else ""
            lines.append(f"  left out: {'; '.join(self.left_out[:10])}{more}")
        lines += [f"  {note}" for note in self.notes]
        return "\n".join(map(printable, lines))
