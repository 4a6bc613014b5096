"""The training samples that a run has at hand, with what its method has recorded for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.replay.access import Batch, Outputs, Tensors
from cl_replay.replay.columns import blank_rows, overwrite
from cl_replay.replay.learner import Learner
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.pool import Pool
from cl_replay.training.classification.step_memory import FixedMemory, LiveMemory

Positions = dict[int, Tensor]


@dataclass
class SampleStore:
    stream: TaskStream
    learner: Learner
    method: Method
    task: int
    device: torch.device
    batch_size: int

    @property
    def new_task(self) -> int | None:
        """The task whose samples are not from memory, until it has entered the buffer."""
        return self.task if len(self.learner.memory.kept) == self.task < len(self.stream.sizes) else None

    @property
    def tasks(self) -> list[int]:
        kept = [task for task, size in enumerate(self.learner.memory.sizes) if size]
        return kept if self.new_task is None else [*kept, self.new_task]

    def positions(self, tasks: Iterable[int]) -> Positions:
        return {task: self.learner.positions(task, self.stream.sizes[task]) for task in tasks}

    def trained(self, tasks: Iterable[int]) -> Positions:
        """The positions at hand, but for any that a part holds out."""
        held = self.method.held_out
        return {t: own[~torch.isin(own, held[t])] if t in held else own for t, own in self.positions(tasks).items()}

    def pool(self, chosen: Iterable[int] | Positions, with_columns: bool = True, has_new: bool = False) -> Pool:
        """Of these positions, or of all at hand of these tasks. `has_new` keeps a stored task's rows new ones."""
        positions = chosen if isinstance(chosen, dict) else self.positions(chosen)
        new = self.task if has_new else self.new_task
        columns = self.method.columns_of(positions) | self._slot_columns(positions, new) if with_columns else {}
        return Pool(self.stream, positions, new, columns, self.device)

    def step_memory(self, stage: list[int], is_filled: bool) -> FixedMemory:
        """`is_filled` says that an online buffer is offered this stage's new rows."""
        memory, method = self.learner.memory, self.method
        old = self.trained(range(len(memory.kept)))
        if memory.slots is None or not is_filled:
            return FixedMemory([len(own) for own in old.values()], stage, partial(self.pool, old))
        positions = old | self.positions([self.task])
        pool = partial(Pool, self.stream, positions, None, method.columns_of(positions), self.device)
        method.slot_columns = {name: rows.to(self.device) for name, rows in method.slot_columns.items()}
        return LiveMemory(memory, stage, pool, method.slot_columns)

    def write(self, pools: list[Pool], name: str, batch: Batch | Outputs, values: Tensor) -> None:
        """To the memory's column, and to the copies of it that `pools` hold."""
        tables = [(ids, columns[name]) for ids, columns in self._stored_tables() if name in columns]
        require(tables, f"write: no on_store has recorded a column {name!r} yet")
        require(batch.ids is not None, "write needs a batch that the run gave, or rows of one by batch.take")
        shape = (len(batch.y), *tables[0][1].shape[1:])
        require(values.shape == shape, f"write: {name!r} needs values of shape {shape}, not {tuple(values.shape)}")
        assert batch.ids is not None
        is_kept = torch.isin(batch.ids.cpu(), torch.cat([ids for ids, _ in tables]))
        ids, values = batch.ids.cpu()[is_kept], values.detach()[is_kept.to(values.device)]
        for own, column in [*tables, *((x.rows, x.columns[name]) for x in pools if name in x.columns)]:
            overwrite(column, own, ids, values)

    def _stored_tables(self) -> list[tuple[Tensor, Tensors]]:
        """The memory's columns, with the ids of their rows."""
        slots, stored = self.learner.memory.slots, self.method.stored_columns.tasks
        if slots is None:
            return [(self.stream.rows(task, own), columns) for task, (own, columns) in stored.items()]
        ids = torch.empty(len(slots), dtype=torch.long)
        for task in set(slots.tasks.tolist()):
            ids[slots.of_task(task)] = self.stream.rows(task, slots.kept(task))
        return [(ids, self.method.slot_columns)]

    def _slot_columns(self, positions: Positions, new_task: int | None) -> Tensors:
        """Of finished tasks, whose positions are in the order of their slots. The new task's rows get blanks."""
        slots, columns = self.learner.memory.slots, {}
        for name, rows in self.method.slot_columns.items():
            assert slots is not None
            parts = [
                blank_rows(rows, len(own)) if task == new_task else rows[slots.of_task(task)]
                for task, own in positions.items()
            ]
            columns[name] = torch.cat([rows[:0], *parts])
        return columns
