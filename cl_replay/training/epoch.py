"""One pass over a stage's data."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Loader:
    """Gives the same batches however often it is started."""

    batches: list[Tensor]
    """Of row numbers."""
    load: Callable[[list[Tensor]], Iterator[Any]]

    def __len__(self) -> int:
        return len(self.batches) or 1  # Lightning first asks before there is a plan, and would stop for a 0.

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.batches) if self.batches else iter(())


@dataclass
class Epoch:
    """What an epoch's steps have done so far."""

    batches: list[Tensor]
    losses: list[Any] = field(default_factory=list)
    extra_samples: int = 0
    """The rows that were trained on besides those of the batches."""
    steps_by_kind: Counter[Hashable] = field(default_factory=Counter)

    @property
    def samples(self) -> int:
        return sum(map(len, self.batches)) + self.extra_samples

    def mean_loss(self) -> Tensor:
        sizes, losses = torch.tensor([len(batch) for batch in self.batches]), self.losses
        whole = torch.stack(losses) if isinstance(losses[0], Tensor) else torch.tensor(losses, dtype=torch.float64)
        return ((whole.cpu().double() * sizes).sum() / sizes.sum()).float()
