"""Calls the parts' hooks before and after a task, and builds the `View` that each hook receives."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch

from cl_replay.common.devices import placed
from cl_replay.common.seeding import generator, seeded
from cl_replay.errors import require, require_choice
from cl_replay.replay.part import defines
from cl_replay.replay.parts.access import Batch, Log, View
from cl_replay.replay.parts.columns import TASK_STRIDE, Columns, sample_keys
from cl_replay.replay.readouts.base import FACTOR
from cl_replay.replay.readouts.temperature import fit_factor
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.expansion import expand, shapes_of
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.samples import Positions, SampleStore

CALIBRATION_SAMPLES = 2000


class Views:
    """Calls the parts' hooks around a task, each with a view of its own."""

    def __init__(self, samples: SampleStore, seed: int, log: Log) -> None:
        self.samples, self.seed, self.log = samples, seed, log
        self.method, self.learner, self.task = samples.method, samples.learner, samples.task

    def before_task(self) -> None:
        method = self.method
        if self.learner.strategy.from_scratch:
            for key in method.objectives | method.updates:
                method.states.pop(key, None)
        method.make_teacher(self.learner.learned_tasks(self.task))
        expand(method, self.task, self.seed)
        self._hold_out()
        self._record("before_task", self.samples.at_hand, method.task_columns)

    def on_store(self) -> None:
        memory = self.learner.memory
        for part in self.method.defining("on_store").values():
            require(
                any(memory.sizes) or getattr(part, "needs_replay", False),
                f"{type(part).__name__}.on_store is for samples that enter the buffer, and the buffer keeps none: "
                "after_task sees all of a task's samples",
            )
        self.samples.drop_unkept_columns()
        is_recorded_by_steps = memory.buffer.is_online and self.task in chain(*self.learner.plans[-1].stages)
        if memory.sizes[-1] and not is_recorded_by_steps:
            self._record("on_store", {self.task: memory.kept[-1]}, self.method.stored_columns)

    def column_bytes(self) -> int:
        """The bytes that `on_store` records for one sample.

        It is tried on one, and the parts' states are restored.
        """
        method, states = self.method, self.method.states
        method.states = copy.deepcopy(states)
        columns = method.record("on_store", 1, partial(self._view, "on_store", {self.task: torch.arange(1)}))
        method.states = states
        return sum(column.nbytes for column in columns.values())

    def after_task(self) -> None:
        for key, part in self.method.defining("after_task").items():
            with self._view("after_task", self.samples.at_hand | self._whole_task(), key) as view:
                require(
                    not part.after_task(view),  # type: ignore[func-returns-value]
                    f"{type(part).__name__}.after_task cannot record columns: use view.write or on_store",
                )

    def fit_readouts(self, names: list[str], learned: int) -> None:
        """Fits each named readout that needs it to the available samples of the first `learned` tasks."""
        method, positions = self.method, self.samples.in_reach(x for x in self.samples.tasks if x < learned)
        for name in names:
            if defines(method.readouts[name], "fit") and name not in method.fitted:
                with method.evaluation_weights(), self._view("fit", positions, name) as view:
                    fitted = method.fitted[name] = method.readouts[name].fit(view)
                    require(isinstance(fitted, dict), f"{name}.fit must return a dict of tensors")

    def calibrate_readouts(self, names: list[str], learned: int) -> None:
        """Fits the factor that turns each readout's scores into logits.

        It uses a random subset of the buffer and of the latest task. With an online buffer, it uses only the
        buffer.
        """
        method, samples = self.method, self.samples
        positions = samples.in_reach(x for x in samples.tasks if x < learned)
        if self.learner.memory.slots is None:
            positions[learned - 1] = samples.stream.positions(learned - 1)
        stride = sum(map(len, positions.values())) // CALIBRATION_SAMPLES + 1
        rng = generator(self.seed, "calibration")
        some = {task: x[torch.randperm(len(x), generator=rng)[::stride]] for task, x in positions.items() if len(x)}
        for name in names:
            if some and not method.gives_logits(name):
                fitted = method.fitted.setdefault(name, {})
                with method.evaluation_weights(), self._view("fit", some, name) as view:
                    fitted[FACTOR] = fit_factor(method.readouts[name], placed(fitted, samples.device), view)

    def _record(self, hook: str, positions: Positions, columns: Columns) -> None:
        keys = sample_keys(positions)
        columns.add(keys, self.method.record(hook, len(keys), partial(self._view, hook, positions)))

    def _hold_out(self) -> None:
        positions, held = self.samples.at_hand, self.method.held_out
        for key, part in self.method.defining("hold_out").items():
            with self._view("hold_out", positions, key) as view:
                chosen = part.hold_out(view)
            if chosen is None:
                continue
            require(
                isinstance(chosen, torch.Tensor) and chosen.dtype == torch.bool and chosen.shape == (view.size,),
                f"{type(part).__name__}.hold_out must give a bool for each of {view.size} samples",
            )
            keys = sample_keys(positions)[chosen.cpu()]
            for task in positions:
                more = keys[keys // TASK_STRIDE == task] % TASK_STRIDE
                held[task] = torch.cat([held.get(task, more[:0]), more]).unique()

    def _whole_task(self) -> Positions:
        return {self.task: torch.arange(self.samples.stream.sizes[self.task])}

    @contextmanager
    def _view(self, hook: str, positions: Positions, key: str) -> Iterator[View]:
        samples, method, task, lent = self.samples, self.method, self.task, LentColumns()
        rng = generator(self.seed, f"{hook} {key}", task)

        def batches(positions: Positions, new_task: int, size: int | None = None) -> Iterator[Batch]:
            for batch in samples.in_order(positions, size, new_task):
                yield lent.watch(batch)
                lent.check_unchanged()

        def only(which: str) -> View:
            choices = {"new": self._whole_task(), "memory": samples.kept, "held_out": method.held_out}
            require_choice("view.only", which, choices)
            return view_of(choices[which], samples.new_task if which == "memory" else task)

        def view_of(positions: Positions, new_task: int) -> View:
            return View(
                network=method.network,
                task=task,
                learned=self.learner.learned_tasks(task if hook in ("hold_out", "before_task") else task + 1),
                state=method.state_of(key),
                generator=rng,
                batches=partial(batches, positions, new_task),
                outputs=Forward(method, task),
                module=method.module_of(key),
                size=sum(map(len, positions.values())),
                only=only,
                log=self.log,
                write=samples.write,
            )

        shapes = shapes_of(method.network)
        # Not in inference mode, as `Trainer.test` is, since a part may turn gradients on.
        with torch.inference_mode(False), torch.no_grad(), evaluating(method.network):
            with seeded(self.seed, f"{hook} {key} globally", task):
                yield view_of(positions, task if hook == "after_task" else samples.new_task)
            lent.check_unchanged()
        method.check_states()
        require(
            shapes_of(method.network) == shapes,
            f"{type(method.parts[key]).__name__}.{hook} has changed the network's shape, so no checkpoint would "
            "load: do that in expand(network, task)",
        )
