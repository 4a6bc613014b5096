"""A source is all rows of one kind of input. It says nothing of which are trained on, beyond what it was told."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.layout import Label
from cl_replay.data.seen import sample_bytes
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Samples, Task, every_fifth, grouped


@dataclass
class Source:
    """The rows of the training split, and then those of the test split if there is one."""

    x: Any
    """Samples with their channels first, `ImageFiles`, or a table's columns."""
    y: Tensor
    """Positions in `classes`."""
    classes: list[Label]
    names: list[str]
    summary: Summary
    tasks: list[Task] = field(default_factory=list)
    """Where the source itself says which rows make a task."""
    scenario: str = "task"
    """The one that suits it by default."""
    ids: Any = None
    """A table's column of them."""
    times: Tensor | None = None
    """Numbers that rise with time, if the tasks are periods."""
    shown: dict[str, Any] = field(default_factory=dict)
    """The columns that tell a user which row is which."""
    reuses_labels: bool = False
    """Whether a benchmark has the same label for other classes under other task labels."""
    fingerprint: str = ""
    form: str = ""
    """Checksums of the rows, and of their shape, dtype and class names. No seed affects them."""

    def __post_init__(self) -> None:
        self.summary.classes, self.summary.first_classes = len(self.names), self.names[:10]
        self.is_test = torch.arange(len(self.y)) >= self.summary.splits["train"]["samples"]

    def samples(self, rows: Tensor, encoding: dict[str, Any] | None = None) -> Samples:
        x = self.x.encode(encoding, rows) if encoding else storage.select(self.x, rows)
        return Samples(x, self.y[rows], None if self.ids is None else self.ids.gather(rows.numpy()).to_numpy())

    def identities(self) -> Tensor:
        """A number for each row, which is the same where the inputs are. It holds only within this process."""
        if hasattr(self.x, "frame"):
            return torch.tensor(self.x.frame.hash_rows().to_numpy().view("int64"))
        return torch.tensor(list(map(hash, sample_bytes([self.x]))))

    def halves(self) -> tuple[Samples, Samples]:
        """The training and the test split. Where there is none, every fifth sample of a class is for testing."""
        is_test, rows = self.is_test.clone(), torch.arange(len(self.y))
        if not is_test.any():
            is_test[torch.cat(list(map(every_fifth, grouped(rows, self.y))))] = True
        return self.samples(rows[~is_test]), self.samples(rows[is_test])


def form_of(x: Any, names: list[Any]) -> str:
    """A checksum of what a fingerprint of the samples `x` leaves out."""
    return fingerprint([], repr((list(x.shape[1:]), str(x.dtype), names)))
