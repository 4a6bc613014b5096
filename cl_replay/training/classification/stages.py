"""A classifier's training of one task, in the order of the calls."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay import Batch, Outputs, Recipe, View
from cl_replay.replay.part import Part
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import generator, seeded
from cl_replay.training.classification.dropped_writes import StrayWeights
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.idle_heads import IdleHeads
from cl_replay.training.classification.pool import Pool
from cl_replay.training.classification.step_memory import FixedMemory, LiveMemory, write_slots
from cl_replay.training.classification.steps import Steps
from cl_replay.training.classification.views import Views

NO_GRADIENT = "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance"


class Stages(Views):
    freeze_backbone: bool
    reestimate_batch_norm: bool
    compiles = False
    """Whether training steps run the network through `torch.compile`. Evaluation and probes never do."""

    def on_task_start(self) -> None:
        self.network.reveal(self.cursor.task)
        if self.freeze_backbone and None in self.replay.similarities():
            require(self.probe().has_textures(self.cursor.task), NO_GRADIENT)
        if self.replay.from_scratch:
            for key in (*self.method.objectives, *self.method.updates):
                self.method.states.pop(key, None)
        self.method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        self.method.task_columns.add(*self._record("before_task", self.tasks_at_hand))

    @property
    def _retrieves(self) -> bool:
        """Whether this stage's batches are of new rows alone, to which each step adds its replayed ones."""
        return self.method.retrieval is not None and self.learner.count_rows(self.planned_stage)[0] > 0

    def epoch_batches(self) -> list[Tensor]:
        if not self._retrieves:
            return super().epoch_batches()
        assert self.method.retrieval is not None
        batches = self.recipe.batches(self.plan.sizes[-1], 0, self.epoch_generator("shuffle"))
        return [batch for batch in batches for _ in range(self.method.retrieval.steps)]

    def load_batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        tasks = [self.cursor.task] if self._retrieves else self.planned_stage.tasks
        yield from self._pool(tasks).batches(batches, self.epoch_generator("augment"))

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.train()
        if self.freeze_backbone:
            self.network.backbone.eval()
        if self.recipe.batch_norm == "frozen":
            self.network.batch_norms().eval()
        method = self.method
        method.fitted = {}
        method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        unused = self.network.unused_outputs(self.stage)
        if method.teacher and method.needs_old_heads:
            unused[method.teacher.outputs[method.teacher.outputs >= 0]] = False
        self._idle_heads = IdleHeads(self.network.heads, unused)
        forward = Forward(
            self.network, self.cursor.task, method.teacher, method.needs_old_heads, self.trainer.strategy
        )
        if self.compiles:
            forward.compiled = torch.compile(self.network.forward)  # It finds the graphs of earlier epochs.
        self._steps = Steps(
            method,
            forward,
            self.trained_parameters(),
            self.planned_stage,
            self._step_memory(),
            self.epoch_generator,
            self._stepped,
        )
        self._stray: StrayWeights | None = None
        self._replays_in_steps = self._retrieves and self.replay.replays
        # Each sample is offered once, in the task's first epoch.
        self._observes = isinstance(self._steps.memory, LiveMemory) and not self._steps.memory.slots.offered
        if self._observes:
            self._labels = self.stream.labels(self.cursor.task).cpu()

    def _stepped(self, parameters: list[torch.nn.Parameter], gradient: list[Tensor]) -> list[Tensor]:
        def clip(optimizer: torch.optim.Optimizer) -> None:
            self.clip_gradients(optimizer, self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm)

        return self._stage_optimizer.stepped(parameters, gradient, clip)

    def _step_memory(self) -> FixedMemory:
        old = range(len(self.memory.kept))
        if self.memory.slots is None or not self._retrieves:
            return FixedMemory(self.memory, self.stage, partial(self._pool, old))
        positions = {task: self.positions(task) for task in (*old, self.cursor.task)}
        pool = partial(Pool, self.stream, positions, None, self.method.columns_of(positions), self.device)
        self.method.slot_columns = {name: rows.to(self.device) for name, rows in self.method.slot_columns.items()}
        return LiveMemory(self.memory, self.stage, pool, self.method.slot_columns)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._steps.begin(batch, self._stage_optimizer.optimizer.param_groups[0]["lr"])
        if self._replays_in_steps:
            self._steps.retrieve()

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        if recipe.backbone_lr is None:
            return super().parameter_groups(recipe)
        backbone = [parameter for parameter in self.network.backbone.parameters() if parameter.requires_grad]
        heads = list(self.network.heads.parameters())
        require(backbone and heads, "backbone_lr needs our heads on a backbone that is trained: unset it")
        return [{"params": heads}, {"params": backbone, "lr": recipe.backbone_lr}]

    def may_fuse(self) -> bool:
        # A fused optimizer would leave the gradient that an update sees scaled up.
        return super().may_fuse() and not (self.method.updates and self.trainer.precision == "16-mixed")

    def batch_loss(self, batch: Batch) -> Tensor:
        loss = self._steps.batch_loss(batch)
        if self._stray is None:
            self._stray = StrayWeights(loss, self._stage_optimizer.optimizer, self.method.states.values())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # The loss scaler skips a step whose gradient has overflowed.
        self._is_skipped = getattr(self.trainer.precision_plugin, "scaler", None) is not None and not all(
            each.grad.isfinite().all() for each in self._steps.parameters if each.grad is not None
        )
        if not self._is_skipped:
            self._steps.change_gradient()
            self._idle_heads.note_gradient()
            self._stage_optimizer.match_layouts()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.method.updates and not self._is_skipped:
            with self._idle_heads.meanwhile_put_back():
                self._steps.after_step()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self._observes and (batch_idx + 1) % self.method.retrieval.steps == 0:  # type: ignore[union-attr]
            self._observe(batch, self._batches[batch_idx])
        self._steps.lent.check_unchanged()
        if self.evaluate_every and self.global_step % self.evaluate_every == 0:
            self._evaluate_inside_task()

    def _observe(self, batch: Batch, positions: Tensor) -> None:
        memory = self._steps.memory
        assert isinstance(memory, LiveMemory)
        if taken := self.memory.observe(positions, self._labels.index_select(0, positions)):
            memory.note(taken, self.method.record("on_store", len(positions), partial(self._view_of_step, batch)))

    @contextmanager
    def _view_of_step(self, batch: Batch, key: str) -> Iterator[View]:
        """Of the step's new rows, with the answers of its own forward pass."""
        outputs, task = self._steps.outputs_of_new(len(batch.y)), self.cursor.task

        def answer(given: Batch) -> Outputs:
            if given is batch and not torch.is_grad_enabled():
                return outputs
            with evaluating(self.network):
                return self._steps.forward(given)

        step = self._steps.by_part.get(key)
        rng = step.generator if step else generator(self.seed, f"on_store {key}", self.global_step)
        with torch.no_grad():
            state = self.method.state_of(key, self.device)
            yield View(
                self.network, task, [*range(task + 1)], state, rng, lambda: iter([batch]), answer, self.device
            )

    def _evaluate_inside_task(self) -> None:
        during, task = self.history.during, self.cursor.task
        if not self.global_step or (during and during[-1]["step"] == self.global_step):
            return  # A gradient is being accumulated, and the weights have not moved.
        with self._idle_heads.meanwhile_put_back(), self._validating():
            with self._clock.paused(), seeded(self.seed, "evaluation", task):
                row = self._first_readouts_row(task + 1)
            self.method.fitted = {}
            if not row or any(map(math.isnan, row)):
                return  # There are no exemplars yet, or an old task's test set is gone.
            during.append({"step": self.global_step, "task": task, "row": row})
            values = {"anytime/acc": statistics.fmean(row)}
            self._log(values | ({"anytime/acc_old": statistics.fmean(row[:-1])} if task else {}))
            self._show_callbacks(row)

    def on_train_epoch_end(self) -> None:
        self.memory.follow_slots()
        self._idle_heads.put_back()
        self.extra_samples = self._steps.extra_samples
        self.method.check_states()
        if self._stray:
            self._stray.check_moved()
        super().on_train_epoch_end()

    def tensors_of_each_process(self) -> Iterator[Tensor]:
        yield from super().tensors_of_each_process()
        for step in self._steps.by_part.values():
            yield from step.state.values()

    def on_task_stored(self) -> None:
        self.method.fitted = {}
        self.method.stored_columns.keep(self.memory.kept)
        if not self.plan.memory_stages:
            self._reestimate_statistics()  # The weights are final, and the records should be of those.
        slots, task = self.memory.slots, self.cursor.task
        for part in self.method.given:
            is_called = any(self.memory.sizes) or type(part).on_store is Part.on_store
            require(
                is_called or getattr(part, "needs_replay", False),
                f"{type(part).__name__}.on_store is for samples that enter the buffer, and the buffer keeps none",
            )
        if not self.memory.sizes[-1]:
            return
        if slots is None:
            self.method.stored_columns.add(*self._record("on_store", [task]))
        elif not any(task in stage for stage in self.plan.stages):  # No step has recorded them.
            write = partial(write_slots, self.method.slot_columns, len(slots), slots.of_task(task).tolist())
            write({})  # So that the parts are not shown the columns of the samples that were there before.
            write(self._record("on_store", [task])[1])

    def on_task_end(self) -> None:
        if self.plan.memory_stages:
            self._reestimate_statistics()
        self.method.end_task()
        self._check_features()
        self.method.fitted = {}
        if self.plan.trains:
            with self._clock.paused():
                self._fit_readouts(self.tasks_at_hand, self.readout_names)

    def _reestimate_statistics(self) -> None:
        count = sum(self.memory.sizes)
        if self.reestimate_batch_norm and count > 1:
            rows = torch.randperm(count, generator=generator(self.seed, "statistics", self.cursor.task))
            # Batches of one size, since each counts the same in the average.
            batches = rows.tensor_split(math.ceil(count / max(4, self._batch_size)))
            pool = self._pool(self.tasks_at_hand, with_columns=False)
            self.network.reestimate_statistics(batch.x for batch in pool.batches(list(batches)))
