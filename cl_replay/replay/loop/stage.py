"""A stage as a user's own loop gets it."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cl_replay.errors import require
from cl_replay.replay.loop.share import Draws

STALE_DRAWS = "with memory_share, every epoch replays the same samples unless you call stage.set_epoch(epoch) first"


@dataclass
class Stage(Dataset):
    """The data of one training stage, as `ReplayLoop.stages` yields it. You never build one yourself.

    A stage is a PyTorch `Dataset` that has the new task's samples first and the replayed ones after them. So give
    it to a `DataLoader` with `shuffle=True`, or loop over `batches`.

    Attributes:
        is_review: Whether the stage trains on stored samples alone, to review what the model has learned.
    """

    parts: dict[int, Any]
    """The samples of each task in the stage."""
    is_review: bool = False
    with_task: bool = False
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    generator: torch.Generator = field(default_factory=torch.Generator)
    online_pass: Callable[[int], Iterator[list[tuple[int, Any, bool, Any]]]] | None = None
    """With an online buffer, a function of the batch size that yields each step's rows, as `_item` takes them."""
    draws: Draws | None = None
    """With `memory_share`, it chooses the rows of each epoch."""
    like: Any = None
    """The new task's data set. If that is a Hugging Face `Dataset`, a `Trainer` gets the stage as one too."""
    new_task: int | None = None
    """The task whose samples are new. A review has none."""
    stored: Callable[[int, int], Tensor] | None = None
    """With `with_replayed`, a function of a task and a row of its part that gives that sample's recorded value."""
    _passes: int = field(default=0, init=False)
    _reads: int = field(default=0, init=False)

    @property
    def tasks(self) -> list[int]:
        """The numbers of the tasks whose samples are in the stage."""
        return list(self.parts)

    @property
    def new_rows(self) -> int:
        """How many rows are new. All rows after those are replayed."""
        return len(self.parts.get(self.new_task, ()))  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """With `memory_share`, chooses the stored samples for an epoch. `batches` calls this for you.

        Args:
            epoch: The epoch's number, which starts from 0 in each stage.
        """
        self._reads = 0
        if self.draws:
            self.draws.set_epoch(epoch)

    def batches(self, batch_size: int) -> Iterator[Any]:
        """Yields the batches of one shuffled epoch.

        Args:
            batch_size: The number of samples in a batch. With an online buffer it counts the new samples alone,
                and the replayed ones follow them in the same batch.
        """
        require(batch_size > 0, f"batch_size must be above 0, not {batch_size}")
        if self.online_pass is None:
            self.set_epoch(self._passes)
            self._passes += 1
            yield from DataLoader(self, batch_size, shuffle=True, collate_fn=self.collate, generator=self.generator)
            return
        for step in self.online_pass(batch_size):
            yield (self.collate or torch.utils.data.default_collate)([self._item(*row) for row in step])

    def __len__(self) -> int:
        return self.draws.new + self.draws.count if self.draws else sum(map(len, self.parts.values()))

    def __getitem__(self, index: int) -> Any:
        require(self.online_pass is None, "an online buffer changes at every step: loop over stage.batches(size)")
        index = range(len(self))[index]
        if self.draws:
            index, self._reads = self.draws.row(index), self._reads + 1
            if self._reads == 2 * len(self) > 2:
                warnings.warn(STALE_DRAWS, stacklevel=2)
        for task, samples in self.parts.items():
            if index < len(samples):
                return self._item(
                    task, samples[index], task != self.new_task, self.stored and self.stored(task, index)
                )
            index -= len(samples)

    def _item(self, task: int, sample: Any, is_replayed: bool, stored: Any) -> Any:
        sample = self.transform(sample) if self.transform else sample
        sample = (sample, task) if self.with_task else sample
        return (sample, is_replayed, stored) if self.stored else sample
