"""What a method's parts do while the network is not training, and the views that they do it with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from cl_replay.errors import require, require_choice
from cl_replay.models.network import Network
from cl_replay.replay.access import Batch, Log, Tensors, View
from cl_replay.replay.part import defines
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import generator, seeded
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.evaluation import evaluation_weights
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.pool import Pool
from cl_replay.training.classification.sample_store import Positions, SampleStore
from cl_replay.training.classification.step_memory import write_slots


class BetweenStages:
    def __init__(self, network: Network, samples: SampleStore, seed: int, log: Log) -> None:
        self.network, self.samples, self.seed, self.log = network, samples, seed, log
        self.method, self.learner, self.task = samples.method, samples.learner, samples.task

    def before_task(self) -> None:
        if self.learner.strategy.from_scratch:
            for key in (*self.method.objectives, *self.method.updates):
                self.method.states.pop(key, None)
        self.method.appoint_teacher(self.network, self.learner.learned_tasks(self.task))
        self._hold_out()
        self.method.task_columns.add(*self._record("before_task", self.samples.tasks))

    def on_store(self) -> None:
        method, memory = self.method, self.learner.memory
        for part in method.given:
            is_called = any(memory.sizes) or not defines(part, "on_store")
            require(
                is_called or getattr(part, "needs_replay", False),
                f"{type(part).__name__}.on_store is for samples that enter the buffer, and the buffer keeps none: "
                "after_task sees all of a task's samples",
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

    def after_task(self) -> None:
        for key, part in self.method.defining("after_task").items():
            positions = self.samples.positions(x for x in self.samples.tasks if x != self.task) | self._whole_task()
            with self._view("after_task", positions, key) as view:
                found = part.after_task(view)  # type: ignore[func-returns-value]
            require(
                not found, f"{type(part).__name__}.after_task cannot record columns: use view.write or on_store"
            )
        self.method.check_states()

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
            if defines(method.readouts[name], "fit") and name not in method.fitted:
                with evaluation_weights(self.network, method), self._view("fit", positions, name) as view:
                    method.fitted[name] = method.readouts[name].fit(view)
                require(isinstance(method.fitted[name], dict), f"{name}.fit must return a dict of tensors")
        method.check_states()

    def _record(self, hook: str, tasks: list[int]) -> tuple[Positions, Tensors]:
        positions = self.samples.positions(tasks)
        found = self.method.record(hook, sum(map(len, positions.values())), partial(self._view, hook, positions))
        self.method.check_states()
        return positions, {name: rows.cpu() for name, rows in found.items()}

    def _hold_out(self) -> None:
        for key, part in self.method.defining("hold_out").items():
            positions = self.samples.positions(self.samples.tasks)
            with self._view("hold_out", positions, key) as view:
                chosen = part.hold_out(view)
            if chosen is None:
                continue
            fits = isinstance(chosen, torch.Tensor) and (chosen.dtype, chosen.shape) == (torch.bool, (view.size,))
            require(fits, f"{type(part).__name__}.hold_out must give a bool for each of {view.size} samples")
            masks = chosen.cpu().split([len(own) for own in positions.values()])
            for (task, own), mask in zip(positions.items(), masks, strict=True):
                held = torch.cat([self.method.held_out.get(task, own[:0]), own[mask]]).unique()
                self.method.held_out[task] = held

    def _whole_task(self) -> Positions:
        return {self.task: torch.arange(self.samples.stream.sizes[self.task])}

    @contextmanager
    def _view(self, purpose: str, positions: Positions, key: str) -> Iterator[View]:
        samples, lent, pools = self.samples, LentColumns(), list[Pool]()
        rng = generator(self.seed, f"{purpose} {key}", self.task)
        learned = self.learner.learned_tasks(self.task + (purpose not in ("hold_out", "before_task")))

        def batches(pool: Pool, size: int = samples.batch_size) -> Iterator[Batch]:
            for batch in pool.in_order(size):
                lent.watch(batch.columns)
                yield batch
                lent.check_unchanged()

        def only(which: str) -> View:
            require_choice("view.only", which, ["new", "memory", "held_out"])
            if which == "memory":
                return view_of(samples.pool(range(len(self.learner.memory.kept))))
            return view_of(
                samples.pool(self._whole_task() if which == "new" else self.method.held_out, has_new=True)
            )

        def view_of(pool: Pool) -> View:
            pools.append(pool)
            return View(
                self.network,
                self.task,
                learned,
                self.method.state_of(key, samples.device),
                rng,
                partial(batches, pool),
                Forward(self.network, self.task, self.method),
                module=self.method.module_of(key, self.network),
                size=len(pool.rows),
                only=only,
                log=self.log,
                write=partial(samples.write, pools),
            )

        with torch.no_grad(), evaluating(self.network), seeded(self.seed, f"{purpose} {key} globally", self.task):
            yield view_of(samples.pool(positions, has_new=purpose == "after_task"))
        lent.check_unchanged()
