"""The memory as a training step draws from it: fixed for the epoch, or filled by an online buffer as it goes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.devices import send
from cl_replay.errors import require
from cl_replay.replay.access import Batch, Tensors
from cl_replay.replay.buffers import Memory
from cl_replay.replay.columns import blank_rows
from cl_replay.training.classification.pool import Pool


class FixedMemory:
    """`pool` is called at the first draw, so that a method which never draws does not pay for it."""

    def __init__(self, sizes: list[int], stage: list[int], pool: Callable[[], Pool]) -> None:
        self._make_pool = pool
        self._in_stage = np.zeros(len(sizes) + 1, dtype=bool)
        self._in_stage[stage] = True
        self._index(np.repeat(np.arange(len(sizes)), sizes))

    @cached_property
    def pool(self) -> Pool:
        return self._make_pool()

    def draw(self, count: int, rng: torch.Generator) -> Batch:
        return self._batch(_some(count, self.size, rng), rng)

    def draw_replayable(self, count: int, rng: torch.Generator) -> Batch:
        return self._batch(self.replayable[_some(count, len(self.replayable), rng)], rng)

    def take(self, numbers: Any, rng: torch.Generator) -> Batch:
        chosen = torch.as_tensor(numbers, dtype=torch.long).cpu().numpy().ravel()
        require(((chosen >= 0) & (chosen < self.size)).all(), f"the memory's samples run from 0 to {self.size - 1}")
        return self._batch(chosen, rng)

    def _index(self, tasks: np.ndarray) -> None:
        self.size, self.replayable = len(tasks), np.flatnonzero(self._in_stage[tasks])

    def _batch(self, chosen: np.ndarray, rng: torch.Generator) -> Batch:
        return self.pool.replay(torch.from_numpy(chosen), rng)


class LiveMemory(FixedMemory):
    """`pool` has the old tasks' kept samples, then all of the new task's. `columns` have a row for each slot."""

    def __init__(self, memory: Memory, stage: list[int], pool: Callable[[], Pool], columns: Tensors) -> None:
        super().__init__(memory.sizes, stage, pool)
        assert memory.slots is not None
        self.slots, self.columns = memory.slots, columns
        self.first_new = sum(memory.sizes)
        self._rows = self.first_new + self.slots.positions
        # The old tasks' rows are in the order of their slots.
        self._rows[np.argsort(self.slots.tasks, kind="stable")[: self.first_new]] = np.arange(self.first_new)
        self._index(self.slots.tasks)

    def note(self, taken: dict[int, int], columns: Tensors) -> None:
        """The slots that have changed, each with its row in the step's new samples and in their `columns`."""
        if len(self._rows) < len(self.slots):
            self._rows = np.resize(self._rows, len(self.slots))
        for slot in taken:
            self._rows[slot] = self.first_new + self.slots.positions[slot]
        self._index(self.slots.tasks)
        if columns or self.columns:
            new = {name: rows[_index(list(taken.values()), rows)] for name, rows in columns.items()}
            write_slots(self.columns, len(self.slots), list(taken), new)

    def _batch(self, chosen: np.ndarray, rng: torch.Generator) -> Batch:
        batch = self.pool.replay(torch.from_numpy(self._rows[chosen]), rng)
        batch.columns.update({name: rows[_index(chosen, rows)] for name, rows in self.columns.items()})
        return batch


def write_slots(columns: Tensors, size: int, slots: list[int], new: Tensors) -> None:
    """Grow `columns` to `size` rows, and give `slots` the `new` ones, or blanks where a column has none."""
    for name in {**columns, **new}:
        rows = columns.get(name, new.get(name, torch.empty(0))[:0])
        if len(rows) < size:
            rows = torch.cat([rows, blank_rows(rows, size - len(rows))])
        rows[_index(slots, rows)] = new[name].to(rows) if name in new else blank_rows(rows, len(slots))
        columns[name] = rows


def _index(rows: list[int] | np.ndarray, of: Tensor) -> Tensor:
    """Indexing by a list would wait for the device."""
    return send(torch.tensor(rows, dtype=torch.long), of.device)


def _some(count: int, size: int, rng: torch.Generator) -> np.ndarray:
    """Row numbers stay in NumPy, whose small operations are several times as quick."""
    require(count > 0 and size, f"cannot draw {count} of the {size} samples in memory")
    return torch.randperm(size, generator=rng).numpy()[:count]
