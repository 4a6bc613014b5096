"""What strategies, buffers and the other parts of a method are shown of a classifier."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay import (
    Batch,
    Probe,
    View,
)
from cl_replay.replay.access import Tensors
from cl_replay.replay.columns import blank_rows
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import generator, seeded
from cl_replay.training.classification import evaluation
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.features import features_of, gives, is_repeatable
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.pool import Pool
from cl_replay.training.classification.probe import ClassifierProbe
from cl_replay.training.continual import ContinualModule


class Views(ContinualModule):
    stream: TaskStream
    network: Network
    method: Method

    @property
    def tasks_at_hand(self) -> list[int]:
        kept = [task for task, size in enumerate(self.memory.sizes) if size]
        is_arriving = len(self.memory.kept) == self.cursor.task and not self.finished
        return [*kept, self.cursor.task] if is_arriving else kept

    def plain_batches(self, task: int, positions: Tensor | None = None) -> Iterator[Batch]:
        """In order and not augmented. By default, all of the task's samples that are at hand."""
        chosen = {task: self.positions(task) if positions is None else positions}
        return Pool(self.stream, chosen, self._new_task, {}, self.device).in_order(self._batch_size)

    def probe(self) -> Probe:
        return ClassifierProbe(self.network, self.plain_batches, self.tasks_at_hand)

    @property
    def _batch_size(self) -> int:
        return self.recipes["learning"].batch_size

    @property
    def _new_task(self) -> int | None:
        """The task whose samples are not from memory."""
        return self.cursor.task if len(self.memory.kept) == self.cursor.task else None

    def _pool(self, tasks: Iterable[int], with_columns: bool = True) -> Pool:
        return self._pool_of({task: self.positions(task) for task in tasks}, with_columns)

    def _pool_of(self, positions: dict[int, Tensor], with_columns: bool = True) -> Pool:
        columns = self.method.columns_of(positions) | self._slot_columns(positions) if with_columns else {}
        return Pool(self.stream, positions, self._new_task, columns, self.device)

    def _slot_columns(self, positions: dict[int, Tensor]) -> Tensors:
        """Of finished tasks, whose positions are in the order of their slots. The new task's rows get blanks."""
        slots, columns = self.memory.slots, {}
        for name, rows in self.method.slot_columns.items():
            assert slots is not None
            parts = [
                blank_rows(rows, len(own)) if task == self._new_task else rows[slots.of_task(task)]
                for task, own in positions.items()
            ]
            columns[name] = torch.cat([rows[:0], *parts])
        return columns

    def _record(self, hook: str, tasks: list[int]) -> tuple[dict[int, Tensor], Tensors]:
        positions = {task: self.positions(task) for task in tasks}
        found = self.method.record(hook, sum(map(len, positions.values())), partial(self._view, hook, positions))
        self.method.check_states()
        return positions, {name: rows.cpu() for name, rows in found.items()}

    @contextmanager
    def _view(self, purpose: str, positions: dict[int, Tensor], key: str) -> Iterator[View]:
        task, method = self.cursor.task, self.method
        forward = Forward(self.network, task, method.teacher, method.needs_old_heads)
        pool, lent = self._pool_of(positions), LentColumns()

        def batches() -> Iterator[Batch]:
            for batch in pool.in_order(self._batch_size):
                lent.watch(batch.columns)
                yield batch
                lent.check_unchanged()

        with torch.no_grad(), evaluating(self.network), seeded(self.seed, f"{purpose} {key} globally", task):
            yield View(
                self.network,
                task,
                self.learned_tasks(task if purpose == "before_task" else task + 1),
                method.state_of(key, self.device),
                generator(self.seed, f"{purpose} {key}", task),
                batches,
                forward,
            )
        lent.check_unchanged()

    def _first_readouts_row(self, count: int) -> list[float]:
        """Empty while that readout has nothing to be fitted to."""
        (name, readout), *_ = self.method.readouts.items()
        slots = self.memory.slots
        if evaluation.needs_fitting(readout) and (not self.learner.plans or (slots is not None and not len(slots))):
            return []
        return self._accuracies(count, [name])[0][0]

    def _accuracies(self, count: int, readouts: list[str]) -> list[list[list[float]]]:
        """As readouts x 2 x tasks: among the outputs that a sample may use, and among its own task's alone."""
        self._fit_readouts([task for task in self.tasks_at_hand if task < count], readouts)
        mine = slice(self.global_rank, None, self.trainer.world_size)
        known = self.stream.test_features
        tests = [
            Samples((known[task] if known else x)[mine], y[mine])
            for task, (x, y) in enumerate(self.stream.test[:count])
        ]
        with evaluating(self.network), evaluation.evaluation_weights(self.network, self.method):
            size = max(64, self._batch_size)
            counts = evaluation.count_right(self.network, self.method, readouts, tests, size, bool(known))
        right, predicted = (self.trainer.strategy.reduce(each, reduce_op="sum").cpu() for each in counts)
        self.history.never_predicted = evaluation.rare_and_missed(self.stream, predicted, count)
        return (right.double() / torch.tensor([len(y) for _, y in self.stream.test[:count]])).tolist()

    def _compute_features(self, identity: Any, with_training: bool) -> None:
        if not is_repeatable(self.network, self.stream.train.x[:2]):
            return
        stream = self.stream = copy.copy(self.stream)  # Other models may use the same stream.
        parts = [stream.train.x if with_training else stream.train.x[:0], *(test.x for test in stream.test)]
        shows_progress = self.trainer.is_global_zero and self.trainer.progress_bar_callback is not None
        # The first process fills the cache, and the others read it.
        for is_first in (True, False):
            if self.trainer.is_global_zero == is_first:
                train, *stream.test_features = features_of(self.network, parts, identity, shows_progress)
            self.trainer.strategy.barrier()
        stream.train_features = train.to(stream.task_ids.device) if with_training else None

    def _check_features(self) -> None:
        if (known := self.stream.train_features) is not None:
            require(
                gives(self.network, self.stream.train.x[-1:], known[-1:]),
                "the backbone has changed since its features were computed: turn model.freeze_backbone off",
            )

    def _fit_readouts(self, tasks: list[int], readouts: list[str]) -> None:
        slots = self.memory.slots
        positions = {task: self.positions(task) if slots is None else slots.kept(task) for task in tasks}
        for name in readouts:
            readout = self.method.readouts[name]
            if evaluation.needs_fitting(readout) and name not in self.method.fitted:
                with (
                    evaluation.evaluation_weights(self.network, self.method),
                    self._view("fit", positions, name) as view,
                ):
                    self.method.fitted[name] = readout.fit(view)
                require(isinstance(self.method.fitted[name], dict), f"{name}.fit must return a dict of tensors")
        self.method.check_states()
