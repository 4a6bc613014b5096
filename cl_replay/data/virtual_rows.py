"""Samples that are made when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_replay.common.devices import CPU
from cl_replay.data import storage


class VirtualRows(ABC):
    """Stands in for a tensor of samples. `x[rows]` makes a tensor of just those rows, and `x[:]` one of all."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> None:
        self.shape, self.ndim, self.dtype, self.device = torch.Size(shape), len(shape), dtype, device
        self.row_numbers = torch.arange(shape[0], device=device)

    @abstractmethod
    def batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yields the samples for each tensor of row numbers."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        rows = self.row_numbers[index]
        chunks = self.batches(rows.flatten().split(storage.chunk_rows(self.shape)))
        return torch.cat(list(chunks)).reshape(rows.shape + self.shape[1:])
