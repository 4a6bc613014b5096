"""What every reader returns: all rows of the data, before they are divided into tasks."""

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
    """The inputs: a tensor with the channels first, `ImageFiles`, or a table's `Features` or `Texts`."""
    y: Tensor
    """Each row's class, as a position in `classes`."""
    classes: list[Label]
    names: list[str]
    summary: Summary
    tasks: list[Task] = field(default_factory=list)
    """The tasks, if the source itself defines them, as a benchmark or a table does."""
    scenario: str = "task"
    """The scenario to use if the user sets none."""
    ids: Any = None
    """A table's column `data.id`."""
    times: Tensor | None = None
    """If the tasks are periods, a number for each row that rises with its time."""
    shown: dict[str, Any] = field(default_factory=dict)
    """The columns that tell a user which row is which."""
    reuses_labels: bool = False
    """Whether a benchmark uses one label for different classes under different task labels."""
    fingerprint: str = ""
    """A checksum of the rows. It does not depend on the seed."""
    form: str = ""
    """A checksum of the rows' shape, dtype and class names. It does not depend on the seed either."""

    def __post_init__(self) -> None:
        self.summary.classes, self.summary.first_classes = len(self.names), self.names[:10]
        self.is_test = torch.arange(len(self.y)) >= self.summary.splits["train"]["samples"]

    def samples(self, rows: Tensor, encoding: dict[str, Any] | None = None) -> Samples:
        x = self.x.encode(encoding, rows) if encoding else storage.select(self.x, rows)
        return Samples(x, self.y[rows], None if self.ids is None else self.ids.gather(rows.numpy()).to_numpy())

    def identities(self) -> Tensor:
        """Returns a number for each row that is equal for equal inputs. It is valid only in this process."""
        if hasattr(self.x, "frame"):
            return torch.tensor(self.x.frame.hash_rows().to_numpy().view("int64"))
        return torch.tensor(list(map(hash, sample_bytes([self.x]))))

    def halves(self) -> tuple[Samples, Samples]:
        """Returns the training and the test split. Without a test split, every fifth sample of a class serves."""
        is_test, rows = self.is_test.clone(), torch.arange(len(self.y))
        if not is_test.any():
            is_test[torch.cat(list(map(every_fifth, grouped(rows, self.y))))] = True
        return self.samples(rows[~is_test]), self.samples(rows[is_test])


def form_of(x: Any, names: list[Any]) -> str:
    """Returns a checksum of the samples' shape and dtype and of the class names, which a fingerprint leaves out."""
    return fingerprint([], repr((list(x.shape[1:]), str(x.dtype), names)))
