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
    losses: list[Tensor | float] = field(default_factory=list)
    extra_samples: int = 0
    """The rows that were trained on besides those of the batches."""
    flops: int = 0

    def __len__(self) -> int:
        return len(self.batches) or 1  # Lightning would skip an empty epoch's hooks.

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.batches) if self.batches else iter(())

    def note_loss(self, batch: int, loss: Tensor) -> None:
        """By position, because some optimizers evaluate a batch more than once."""
        # On the CPU, a small tensor kept from each step would stop the allocator reusing the large ones' room.
        self.losses[batch:] = [loss.item() if loss.device.type == "cpu" else loss.detach()]

    def mean_loss(self) -> Tensor:
        sizes = torch.tensor([len(batch) for batch in self.batches])
        losses: Any = self.losses
        losses = torch.stack(losses) if isinstance(losses[0], Tensor) else torch.tensor(losses, dtype=torch.float64)
        return ((losses.cpu().double() * sizes).sum() / sizes.sum()).float()
