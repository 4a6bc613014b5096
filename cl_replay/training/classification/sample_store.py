"""The training samples that a run has at hand, with what its method has recorded for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cl_replay.data.task_stream import TaskStream
from cl_replay.replay.access import Tensors
from cl_replay.replay.columns import blank_rows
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

    def pool(self, chosen: Iterable[int] | Positions, with_columns: bool = True) -> Pool:
        """Of these positions, or of all that are at hand of these tasks."""
        positions = chosen if isinstance(chosen, dict) else self.positions(chosen)
        columns = self.method.columns_of(positions) | self._slot_columns(positions) if with_columns else {}
        return Pool(self.stream, positions, self.new_task, columns, self.device)

    def step_memory(self, stage: list[int], is_filled: bool) -> FixedMemory:
        """`is_filled` says that an online buffer is offered this stage's new rows."""
        memory, method = self.learner.memory, self.method
        old = range(len(memory.kept))
        if memory.slots is None or not is_filled:
            return FixedMemory(memory, stage, partial(self.pool, old))
        positions = self.positions([*old, self.task])
        pool = partial(Pool, self.stream, positions, None, method.columns_of(positions), self.device)
        method.slot_columns = {name: rows.to(self.device) for name, rows in method.slot_columns.items()}
        return LiveMemory(memory, stage, pool, method.slot_columns)

    def _slot_columns(self, positions: Positions) -> Tensors:
        """Of finished tasks, whose positions are in the order of their slots. The new task's rows get blanks."""
        slots, columns = self.learner.memory.slots, {}
        for name, rows in self.method.slot_columns.items():
            assert slots is not None
            parts = [
                blank_rows(rows, len(own)) if task == self.new_task else rows[slots.of_task(task)]
                for task, own in positions.items()
            ]
            columns[name] = torch.cat([rows[:0], *parts])
        return columns
