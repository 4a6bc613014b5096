"""The samples of permuted tasks, held as one tensor and an order of pixels for each task."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.virtual_rows import VirtualRows

GATHERED_VALUES = 2**17
"""In one gather, whose index takes 8 bytes for each value and should stay in the processor's cache."""


class PermutedRows(VirtualRows):
    """Row `i` is `samples[rows[i]]`, with its pixels in the order `orders[order_ids[i]]`."""

    WHY_READ_ONLY = "the tasks of a permuted stream share their samples"
    samples: Tensor
    orders: Tensor
    rows: Tensor
    order_ids: Tensor

    def __new__(cls, samples: Tensor, orders: Tensor, rows: Tensor, order_ids: Tensor) -> Self:
        # With no storage of its own, so that nothing can read the samples in their first order by mistake.
        self = Tensor._make_wrapper_subclass(cls, (len(rows), *samples.shape[1:]), dtype=samples.dtype)
        self.samples, self.orders, self.rows, self.order_ids = samples, orders, rows, order_ids
        return self

    @classmethod
    def of(cls, samples: Tensor, order: Tensor) -> Self:
        """All of `samples`, in one order."""
        rows = torch.arange(len(samples), dtype=torch.int32)
        return cls(samples, order[None], rows, torch.zeros_like(rows))

    @classmethod
    def joined(cls, parts: Sequence[Tensor]) -> Self:
        """`torch.cat` of tasks, of which some may be plain tensors. What they share is held once."""
        unchanged = torch.arange(pixel_count(parts[0]))
        tasks = [part if isinstance(part, cls) else cls.of(part, unchanged) for part in parts]
        distinct = {id(task.samples): task.samples for task in tasks}
        starts, count = {}, 0
        for key, own in distinct.items():
            starts[key], count = count, count + len(own)
        samples = storage.collect(distinct.values(), count) if len(distinct) > 1 else tasks[0].samples
        rows = torch.cat([task.rows + starts[id(task.samples)] for task in tasks])
        order_ids = torch.cat([task.order_ids + number for number, task in enumerate(tasks)])
        return cls(samples, torch.cat([task.orders for task in tasks]), rows, order_ids)

    def held(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.samples, self.orders, self.rows, self.order_ids

    def gather_rows(self, numbers: Tensor) -> Tensor:
        return self._gather(self.rows.index_select(0, numbers), self.order_ids.index_select(0, numbers))

    def _gather(self, rows: Tensor, order_ids: Tensor) -> Tensor:
        x, pixels = self.samples.index_select(0, rows).contiguous(), self.orders.shape[1]
        step = max(1, GATHERED_VALUES // pixels)
        for start in range(0, len(x), step):
            orders = self.orders.index_select(0, order_ids[start : start + step])
            channels = x[start : start + step].view(len(orders), -1, pixels)
            channels.copy_(channels.gather(2, orders[:, None].expand_as(channels)))
        return x

    def _form(self) -> Tensor:
        return self.samples[:1].expand(len(self.rows), *self.samples.shape[1:])

    def _rows(self, index: Any) -> Tensor:
        rows, order_ids = self.rows[index], self.order_ids[index]
        return self._gather(rows.flatten(), order_ids.flatten()).view(*rows.shape, *self.samples.shape[1:])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), self.held()


torch.serialization.add_safe_globals([PermutedRows])


def pixel_count(x: Tensor) -> int:
    """Of an image's channel. For other samples, the features or steps."""
    return x.shape[2] * x.shape[3] if x.ndim == 4 else x.shape[-1]
