"""The samples of permuted tasks, held as one tensor and an order of pixels for each task."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cl_replay.data.virtual_rows import VirtualRows


class PermutedRows(VirtualRows):
    """Stands in for the samples of several permuted tasks, without a copy for each task.

    Its rows are all of `samples` with their pixels in the first of `orders`, then all in the second, and so on.
    """

    def __init__(self, samples: Tensor, orders: Tensor) -> None:
        super().__init__([len(orders) * len(samples), *samples.shape[1:]], samples.dtype, samples.device)
        self.samples, self.orders = samples, orders
        self.nbytes = samples.nbytes + orders.nbytes

    def batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return map(self._gather, batches)

    def _gather(self, rows: Tensor) -> Tensor:
        x = self.samples.index_select(0, rows % len(self.samples))
        orders = self.orders.index_select(0, rows // len(self.samples))
        channels = x.flatten(1).unflatten(1, (-1, orders.shape[1]))
        return channels.gather(2, orders[:, None].expand_as(channels)).view_as(x)

    def to(self, device: torch.device) -> "PermutedRows":
        return PermutedRows(self.samples.to(device), self.orders.to(device))
