"""What a method's parts do while the network is not training, and the views that they do it with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from cl_replay.common.seeding import generator, seeded
from cl_replay.errors import require, require_choice
from cl_replay.models.network import Network
from cl_replay.replay.part import defines
from cl_replay.replay.parts.access import Batch, Log, View
from cl_replay.replay.parts.columns import Columns, sample_keys
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.evaluation import evaluation_weights
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.samples import Positions, SampleStore


class Views:
    """Calls the parts' hooks around a task, each with a view of its own."""

    def __init__(self, network: Network, samples: SampleStore, seed: int, log: Log) -> None:
        self.network, self.samples, self.seed, self.log = network, samples, seed, log
        self.method, self.learner, self.task = samples.method, samples.learner, samples.task

    def before_task(self) -> None:
        if self.learner.strategy.from_scratch:
            for key in (*self.method.objectives, *self.method.updates):
                self.method.states.pop(key, None)
        self.method.make_teacher(self.network, self.learner.learned_tasks(self.task))
        self._hold_out()
        self._record("before_task", self.samples.tasks, self.method.task_columns)

    def on_store(self) -> None:
        memory = self.learner.memory
        for part in self.method.defining("on_store").values():
            require(
                any(memory.sizes) or getattr(part, "needs_replay", False),
                f"{type(part).__name__}.on_store is for samples that enter the buffer, and the buffer keeps none: "
                "after_task sees all of a task's samples",
            )
        self.method.stored_columns.keep(sample_keys(dict(enumerate(memory.kept))))
        is_recorded_by_steps = memory.slots is not None and any(
            self.task in x for x in self.learner.plans[-1].stages
        )
        if memory.sizes[-1] and not is_recorded_by_steps:
            self._record("on_store", [self.task], self.method.stored_columns)

    def after_task(self) -> None:
        for key, part in self.method.defining("after_task").items():
            positions = self.samples.positions(x for x in self.samples.tasks if x != self.task) | self._whole_task()
            with self._view("after_task", positions, key) as view:
                found = part.after_task(view)  # type: ignore[func-returns-value]
            require(
                not found, f"{type(part).__name__}.after_task cannot record columns: use view.write or on_store"
            )

    def fit_readouts(self, tasks: list[int], names: list[str]) -> None:
        method, positions = self.method, self.samples.in_reach(tasks)
        for name in names:
            if defines(method.readouts[name], "fit") and name not in method.fitted:
                with evaluation_weights(self.network, method), self._view("fit", positions, name) as view:
                    fitted = method.fitted[name] = method.readouts[name].fit(view)
                    require(isinstance(fitted, dict), f"{name}.fit must return a dict of tensors")

    def _record(self, hook: str, tasks: list[int], columns: Columns) -> None:
        positions = self.samples.positions(tasks)
        keys = sample_keys(positions)
        columns.add(keys, self.method.record(hook, len(keys), partial(self._view, hook, positions)))

    def _hold_out(self) -> None:
        for key, part in self.method.defining("hold_out").items():
            positions = self.samples.positions(self.samples.tasks)
            with self._view("hold_out", positions, key) as view:
                chosen = part.hold_out(view)
            if chosen is None:
                continue
            fits = isinstance(chosen, torch.Tensor) and (chosen.dtype, chosen.shape) == (torch.bool, (view.size,))
            require(fits, f"{type(part).__name__}.hold_out must give a bool for each of {view.size} samples")
            masks = chosen.cpu().split([len(each) for each in positions.values()])
            for (task, of_task), mask in zip(positions.items(), masks, strict=True):
                before = self.method.held_out.get(task, of_task[:0])
                self.method.held_out[task] = torch.cat([before, of_task[mask]]).unique()

    def _whole_task(self) -> Positions:
        return {self.task: torch.arange(self.samples.stream.sizes[self.task])}

    @contextmanager
    def _view(self, hook: str, positions: Positions, key: str) -> Iterator[View]:
        samples, lent, rng = self.samples, LentColumns(), generator(self.seed, f"{hook} {key}", self.task)

        def only(which: str) -> View:
            require_choice("view.only", which, ["new", "memory", "held_out"])
            if which == "memory":
                return view_of(dict(enumerate(self.learner.memory.kept)), samples.new_task)
            return view_of(self._whole_task() if which == "new" else self.method.held_out, self.task)

        def view_of(positions: Positions, new_task: int) -> View:
            def batches(size: int | None = None) -> Iterator[Batch]:
                for batch in samples.in_order(positions, size, new_task):
                    lent.watch(batch.columns)
                    yield batch
                    lent.check_unchanged()

            return View(
                network=self.network,
                task=self.task,
                learned=self.learner.learned_tasks(self.task + (hook not in ("hold_out", "before_task"))),
                state=self.method.state_of(key, samples.device),
                generator=rng,
                batches=batches,
                outputs=Forward(self.network, self.task, self.method),
                module=self.method.module_of(key, self.network),
                size=sum(map(len, positions.values())),
                only=only,
                log=self.log,
                write=samples.write,
            )

        # Not in inference mode, as `Trainer.test` is, since a part may turn gradients on.
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.network):
            with seeded(self.seed, f"{hook} {key} globally", self.task):
                yield view_of(positions, self.task if hook == "after_task" else samples.new_task)
            lent.check_unchanged()
        self.method.check_states()
