"""One pass over a stage's data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass
class Loader:
    """The data loader of one epoch. It gives the same batches every time that it is iterated."""

    batches: Sequence[Tensor]
    """The row numbers of each batch."""
    load: Callable[[Sequence[Tensor]], Iterator[Any]]

    def __len__(self) -> int:
        return len(self.batches) or 1  # Lightning first asks before there is a plan, and would stop for a 0.

    def __iter__(self) -> Iterator[Any]:
        return self.load(self.batches) if self.batches else iter(())


@dataclass
class Epoch:
    """The losses and the number of samples of the epoch that is being trained."""

    batches: Sequence[Tensor]
    losses: list[Any] = field(default_factory=list)
    extra_samples: int = 0
    """How many rows were trained on in addition to `batches`, such as those that a retrieval drew."""

    @property
    def samples(self) -> int:
        return sum(map(len, self.batches)) + self.extra_samples

    def mean_loss(self) -> float:
        losses = torch.stack(self.losses).tolist() if isinstance(self.losses[0], Tensor) else self.losses
        return np.average(losses, weights=list(map(len, self.batches)))
