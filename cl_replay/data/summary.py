"""A description of the data that was read. It is printed before training, and kept in `results.json`."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from cl_replay.common.files import printable
from cl_replay.data.layout import Layout
from cl_replay.data.tasks import Samples
from cl_replay.errors import listed

AXIS_NAMES = {1: "features", 2: "channels x steps", 3: "channels x height x width"}


@dataclass
class Summary:
    """The reader, the split and the stream each add what they know to this one object."""

    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For `train` and `test`: its `name` in the source, and its number of `samples` there."""
    classes: int = 0
    first_classes: list[str] = field(default_factory=list)
    axes: str | None = None
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    range: list[float] = field(default_factory=list)
    used: dict[str, int] = field(default_factory=dict)
    """How many `tasks`, `classes`, and `train` and `test` samples the stream has."""

    def add_split(self, name: str, samples: int) -> None:
        self.splits["test" if self.splits else "train"] = {"name": name, "samples": samples}

    def leave_out(self, what: str, names: Iterable[str], used: Container[str]) -> list[str]:
        """Records and returns those of the `names` that are not `used`. `what` says what they are."""
        if unused := [name for name in names if name not in used]:
            self.left_out.append(f"{what} {listed(unused)}")
        return unused

    def describe(self, layout: Layout, train: list[Samples], test: list[Samples]) -> None:
        """Adds what the stream has made of the source. `train` and `test` have each task's samples."""
        scale = layout.training_scale()
        self.shape, self.range = layout.shape, [scale.low, scale.high]
        self.dtype = layout.dtype.removeprefix("torch.")
        self.used = {
            "tasks": len(train),
            "classes": len(set(chain(*layout.classes))),
            "train": sum(len(y) for _, y in train),
            "test": sum(len(y) for _, y in test),
        }

    def remarks(self) -> list[str]:
        left_out = [f"left out: {'; '.join(self.left_out[:10])}"] if self.left_out else []
        return left_out + self.notes

    def text(self, scenario: str, evaluated_on: str) -> str:
        train, test = self.splits.values()
        name = "the whole folder" if train["name"] == "." else train["name"]
        meaning = "tokens" if self.axes == "NT" else AXIS_NAMES.get(len(self.shape), "values")
        lines = [
            f"Read {train['samples']:,} training samples ({name}) "
            f"and {test['samples']:,} test samples ({test['name']}).",
            f"classes: {self.classes:,} ({listed(self.first_classes, 10)}{', ...' if self.classes > 10 else ''})",
            f"samples: {' x '.join(map(str, self.shape))} ({meaning}), {self.dtype}, "
            f"from {self.range[0]:.6g} to {self.range[1]:.6g}",
            f"stream: {self.used['tasks']:,} task{'s' if self.used['tasks'] > 1 else ''} "
            f"in the {scenario} scenario, "
            f"with {self.used['classes']:,} classes, "
            f"{self.used['train']:,} training and {self.used['test']:,} {evaluated_on} samples",
        ]
        return "\n  ".join(map(printable, lines + self.remarks()))
