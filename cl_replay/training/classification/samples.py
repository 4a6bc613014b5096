"""Makes batches from the training samples that a run may use, with the columns that its parts have recorded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from more_itertools import repeat_each
from torch import Tensor

from cl_replay.common.devices import send
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.replay.learner import Learner
from cl_replay.replay.parts.access import Batch, Outputs, Tensors
from cl_replay.replay.parts.columns import TASK_STRIDE, sample_keys
from cl_replay.replay.plan import PlannedStage
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.retrieval import Retrieval
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.method import Method

Positions = dict[int, Tensor]
"""Maps a task to the positions of some samples within that task's training set."""
NO_TASK = -1


@dataclass
class SampleStore:
    """Gives access to the samples that the current task may use: its own, and those in the buffer.

    A sample's *position* counts within its task's training set. Its *row* counts within the stream's `train`, which
    holds all tasks.
    """

    stream: TaskStream
    learner: Learner
    method: Method
    task: int
    device: torch.device
    batch_size: int

    @property
    def new_task(self) -> int:
        """The task whose samples count as new and not as replayed.

        It is `NO_TASK` once that has entered the buffer.
        """
        return self.task if len(self.learner.memory.kept) == self.task < len(self.stream.sizes) else NO_TASK

    @property
    def tasks(self) -> list[int]:
        """The tasks that have samples to use, with the new task last."""
        kept = [task for task, size in enumerate(self.learner.memory.sizes) if size]
        return kept if self.new_task == NO_TASK else [*kept, self.new_task]

    @cached_property
    def keys(self) -> Tensor:
        """The key under which each row's columns are stored. The keys are in ascending order."""
        return sample_keys({task: self.stream.positions(task) for task in range(len(self.stream.sizes))})

    def positions(self, tasks: Iterable[int]) -> Positions:
        """The usable samples of these tasks: the buffered ones of an old task, and all of the new task's."""
        return {task: self.learner.positions(task, self.stream.sizes[task]) for task in tasks}

    @property
    def at_hand(self) -> Positions:
        return self.positions(self.tasks)

    @property
    def kept(self) -> Positions:
        return dict(enumerate(self.learner.memory.kept))

    def trained(self, positions: Positions) -> Positions:
        """Removes the samples that a part has held out."""
        held = self.method.held_out
        return {task: x[~torch.isin(x, held[task])] if task in held else x for task, x in positions.items()}

    def in_reach(self, tasks: Iterable[int]) -> Positions:
        """The samples that may be read again.

        With an online buffer, even the new task has only its buffered ones.
        """
        slots = self.learner.memory.slots
        return self.positions(tasks) if slots is None else {task: slots.kept(task) for task in tasks}

    def retrieval_in(self, stage: PlannedStage) -> Retrieval | None:
        """The retrieval that this stage uses, if any.

        With a retrieval, the stage's batches contain only new samples, and each step adds the replayed ones.
        """
        return self.method.retrieval if self.learner.count_rows(stage)[0] else None

    def epoch(self, stage: PlannedStage, recipe: Recipe, rng: torch.Generator) -> Sequence[Tensor]:
        """Returns the rows of each batch of one epoch."""
        retrieval = self.retrieval_in(stage)
        batches = self.mixed(self.positions([self.task] if retrieval else stage.tasks), stage, recipe, rng)
        return list(repeat_each(batches, retrieval.steps)) if retrieval else batches

    def mixed(
        self, positions: Positions, stage: PlannedStage, recipe: Recipe, rng: torch.Generator
    ) -> Sequence[Tensor]:
        """Shuffles these samples into batches of rows, as the recipe says. Held-out samples are left out."""
        positions = self.trained(positions)
        rows = self.rows(positions)
        require(len(rows), f"every sample of a stage of task {self.task} is held out")
        new = len(positions[self.task]) if self.learner.count_rows(stage)[0] else 0
        batches = recipe.batches(new, len(rows) - new, rng)
        return rows[torch.cat(batches)].split(list(map(len, batches)))

    def rows(self, positions: Positions) -> Tensor:
        return torch.searchsorted(self.keys, sample_keys(positions))

    def batches(
        self, batches: Sequence[Tensor], new_task: int, rng: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Loads a batch for each tensor of rows. If `rng` is given, the samples are augmented."""
        return map(partial(self.batch, new_task), batches, self.stream.store.views(batches, rng))

    def batch(self, new_task: int, rows: Tensor, x: Tensor) -> Batch:
        store, device = self.stream.store, self.device
        ids = rows if store.task_ids.is_cpu else send(rows, store.task_ids.device)
        y, task = store.train.y.index_select(0, ids), store.task_ids.index_select(0, ids)
        if y.device != device:
            y, task = send(y, device), send(task, device)
        batch = Batch(x, y, task, task != new_task, self._columns(rows, new_task), ids=ids)
        if (features := store.train_features) is not None:
            return batch.with_features(send(features[send(ids, features.device)], device))
        return batch

    def in_order(
        self, positions: Positions, size: int | None = None, new_task: int | None = None
    ) -> Iterator[Batch]:
        """Loads these samples in order and without augmentation. No batch mixes two tasks."""
        by_task = (self.rows({task: each}) for task, each in positions.items() if len(each))
        batches = [batch for rows in by_task for batch in rows.split(size or self.batch_size)]
        return self.batches(batches, self.new_task if new_task is None else new_task)

    def write(self, name: str, batch: Batch | Outputs, values: Tensor) -> None:
        require(batch.ids is not None, "write needs a batch that the run gave, or rows of one by batch.take")
        self.method.stored_columns.write(name, self.keys[torch.as_tensor(batch.ids).cpu()], values)

    def drop_unkept_columns(self) -> None:
        self.method.stored_columns.keep(sample_keys(self.kept))

    def _columns(self, rows: Tensor, new_task: int) -> Tensors:
        stored, of_task = self.method.stored_columns, self.method.task_columns
        if not (stored.values or of_task.values):
            return {}
        twice = stored.values.keys() & of_task.values
        require(not twice, f"both before_task and on_store record the columns {sorted(twice)}: rename them")
        keys = stored_keys = self.keys[rows]
        if self.learner.memory.slots is not None:
            # An online buffer holds some of the new samples too, but their records are for when they are replayed.
            stored_keys = keys.where(keys // TASK_STRIDE != new_task, -1)
        return stored.lookup(stored_keys, self.device) | of_task.lookup(keys, self.device)


class StepMemory:
    """The buffered samples that a training step can draw.

    They are numbered task by task, or by their slots while an online buffer is being filled.
    """

    def __init__(self, samples: SampleStore, stage_tasks: list[int], is_filling: bool) -> None:
        self.samples, self.slots = samples, samples.learner.memory.slots if is_filling else None
        self._is_in_stage = np.isin(range(samples.task + 1), stage_tasks)
        self._all_keys, self._largest_draw = samples.keys.numpy(), 0
        self.lent = LentColumns()
        self.refresh()

    def refresh(self) -> None:
        """Reads the buffer's contents again. It uses NumPy, which is several times faster on small arrays."""
        if self.slots is None:
            self.keys = sample_keys(self.samples.trained(self.samples.kept)).numpy()
        else:
            self.keys = self.slots.tasks * TASK_STRIDE + self.slots.positions
        self.size, self.replayable = len(self.keys), np.flatnonzero(self._is_in_stage[self.keys // TASK_STRIDE])

    def draw_sizes(self) -> tuple[int, int]:
        """The most rows that `draw` and `draw_replayable` can return now. A step's FLOPs depend on these."""
        most = self._largest_draw or self.size
        return min(self.size, most), min(len(self.replayable), most)

    def draw(self, rng: torch.Generator, count: int) -> Batch:
        return self._batch(self._some(count, self.size, rng), rng)

    def draw_replayable(self, rng: torch.Generator, count: int) -> Batch:
        return self._batch(self.replayable[self._some(count, len(self.replayable), rng)], rng)

    def take(self, rng: torch.Generator, numbers: Any) -> Batch:
        chosen = np.asarray(numbers.cpu() if isinstance(numbers, Tensor) else numbers, np.int64).ravel()
        require(((chosen >= 0) & (chosen < self.size)).all(), f"the memory's samples run from 0 to {self.size - 1}")
        return self._batch(chosen, rng)

    def _batch(self, chosen: np.ndarray, rng: torch.Generator) -> Batch:
        rows = torch.from_numpy(self._all_keys.searchsorted(self.keys[chosen]))
        return self.lent.watch(self.samples.batch(NO_TASK, rows, self.samples.stream.store.view(rows, rng)))

    def _some(self, count: int, size: int, rng: torch.Generator) -> np.ndarray:
        require(count > 0 and size, f"cannot draw {count} of the {size} samples in memory")
        self._largest_draw = max(self._largest_draw, count)
        return torch.randperm(size, generator=rng).numpy()[:count]
