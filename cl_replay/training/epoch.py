"""One pass over a stage's data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Epoch:
    """A loader that gives the same batches however often Lightning starts it, and what its steps have found."""

    batches: list[Tensor]
    """Of row numbers."""
    load: Callable[[list[Tensor]], Iterator[Any]]
    losses: Tensor = field(default_factory=lambda: torch.empty(0))
    """One tensor, since a small one kept from each step stops the allocator reusing the large ones' room."""
    latest_loss: Tensor = field(default_factory=lambda: torch.empty(()))
    batches_done: int = 0
    extra_samples: int = 0
    """The rows that were trained on besides those of the batches."""
    flops: int = 0

    def __len__(self) -> int:
        return len(self.batches) or 1  # Lightning would skip an empty epoch's hooks.

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.batches) if self.batches else iter(())

    def note_loss(self, batch: int, loss: Tensor) -> None:
        """By position, because some optimizers evaluate a batch more than once."""
        if not self.batches_done:
            self.losses = loss.new_empty(len(self.batches))
        self.losses[batch] = self.latest_loss = loss
        self.batches_done = batch + 1

    def mean_loss(self) -> Tensor:
        sizes = torch.tensor([len(batch) for batch in self.batches])
        return ((self.losses.cpu().double() * sizes).sum() / sizes.sum()).float()
