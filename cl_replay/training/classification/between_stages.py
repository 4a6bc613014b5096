"""What a method's parts do while the network is not training, and the views that they do it with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay.access import Batch, Tensors, View
from cl_replay.replay.part import Part
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import generator, seeded
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.evaluation import evaluation_weights, needs_fitting
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.sample_store import Positions, SampleStore
from cl_replay.training.classification.step_memory import write_slots


class BetweenStages:
    def __init__(self, network: Network, samples: SampleStore, seed: int) -> None:
        self.network, self.samples, self.seed = network, samples, seed
        self.method, self.learner, self.task = samples.method, samples.learner, samples.task

    def before_task(self) -> None:
        if self.learner.strategy.from_scratch:
            for key in (*self.method.objectives, *self.method.updates):
                self.method.states.pop(key, None)
        self.method.appoint_teacher(self.network, self.learner.learned_tasks(self.task))
        self.method.task_columns.add(*self._record("before_task", self.samples.tasks))

    def on_store(self) -> None:
        method, memory = self.method, self.learner.memory
        for part in method.given:
            is_called = any(memory.sizes) or type(part).on_store is Part.on_store
            require(
                is_called or getattr(part, "needs_replay", False),
                f"{type(part).__name__}.on_store is for samples that enter the buffer, and the buffer keeps none",
            )
        if not memory.sizes[-1]:
            return
        if memory.slots is None:
            method.stored_columns.add(*self._record("on_store", [self.task]))
        elif not any(self.task in stage for stage in self.learner.plans[-1].stages):  # No step has recorded them.
            slots = memory.slots.of_task(self.task).tolist()
            write = partial(write_slots, method.slot_columns, len(memory.slots), slots)
            write({})  # So that the parts are not shown the columns of the samples that were there before.
            write(self._record("on_store", [self.task])[1])

    def reestimate_statistics(self) -> None:
        if (count := sum(self.learner.memory.sizes)) > 1:
            rows = torch.randperm(count, generator=generator(self.seed, "statistics", self.task))
            # Batches of one size, since each counts the same in the average.
            batches = rows.tensor_split(math.ceil(count / max(4, self.samples.batch_size)))
            pool = self.samples.pool(self.samples.tasks, with_columns=False)
            self.network.reestimate_statistics(batch.x for batch in pool.batches(list(batches)))

    def fit_readouts(self, tasks: list[int], names: list[str]) -> None:
        method, slots = self.method, self.learner.memory.slots
        positions = self.samples.positions(tasks) if slots is None else {task: slots.kept(task) for task in tasks}
        for name in names:
            if needs_fitting(method.readouts[name]) and name not in method.fitted:
                with evaluation_weights(self.network, method), self._view("fit", positions, name) as view:
                    method.fitted[name] = method.readouts[name].fit(view)
                require(isinstance(method.fitted[name], dict), f"{name}.fit must return a dict of tensors")
        method.check_states()

    def _record(self, hook: str, tasks: list[int]) -> tuple[Positions, Tensors]:
        positions = self.samples.positions(tasks)
        found = self.method.record(hook, sum(map(len, positions.values())), partial(self._view, hook, positions))
        self.method.check_states()
        return positions, {name: rows.cpu() for name, rows in found.items()}

    @contextmanager
    def _view(self, purpose: str, positions: Positions, key: str) -> Iterator[View]:
        pool, lent = self.samples.pool(positions), LentColumns()

        def batches() -> Iterator[Batch]:
            for batch in pool.in_order(self.samples.batch_size):
                lent.watch(batch.columns)
                yield batch
                lent.check_unchanged()

        with torch.no_grad(), evaluating(self.network), seeded(self.seed, f"{purpose} {key} globally", self.task):
            yield View(
                self.network,
                self.task,
                self.learner.learned_tasks(self.task if purpose == "before_task" else self.task + 1),
                self.method.state_of(key, self.samples.device),
                generator(self.seed, f"{purpose} {key}", self.task),
                batches,
                Forward(self.network, self.task, self.method),
            )
        lent.check_unchanged()
