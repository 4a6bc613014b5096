"""A classifier's training of one task, in the order of the calls."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay import (
    Batch,
)
from cl_replay.seeding import generator
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.idle_heads import IdleHeads
from cl_replay.training.classification.steps import Steps
from cl_replay.training.classification.views import Views

NO_GRADIENT = "a frozen backbone has no gradient: set model.replay.similarity to FeatureDistance"


class Stages(Views):
    freeze_backbone: bool
    reestimate_batch_norm: bool

    def on_task_start(self) -> None:
        self.network.reveal(self.cursor.task)
        if self.freeze_backbone and None in self.replay.similarities():
            require(self.probe().has_textures(self.cursor.task), NO_GRADIENT)
        if self.replay.from_scratch:
            self.method.states.clear()
        self.method.appoint_teacher(self.network, self.learned_tasks(self.cursor.task))
        self._record("before_task", self.method.task_columns, self.tasks_at_hand)

    def load_batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        yield from self._pool(self.planned_stage.tasks).batches(batches, self.epoch_generator("augment"))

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
        self._steps = Steps(
            method,
            Forward(self.network, self.cursor.task, method.teacher, method.needs_old_heads, self.trainer.strategy),
            self.trained_parameters(),
            self.planned_stage.is_review,
            partial(self._pool, range(len(self.memory.kept))),
            sum(self.memory.sizes),
            self.epoch_generator,
        )

    def may_fuse(self) -> bool:
        # A fused optimizer would leave the gradient that an update sees scaled up.
        return super().may_fuse() and not (self.method.updates and self.trainer.precision == "16-mixed")

    def batch_loss(self, batch: Batch) -> Tensor:
        return self._steps.batch_loss(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._steps.change_gradient()
        self._idle_heads.note_gradient()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.method.updates:
            with self._idle_heads.meanwhile_put_back():
                self._steps.after_step()

    def on_train_epoch_end(self) -> None:
        self._idle_heads.put_back()
        self.extra_samples = self._steps.extra_samples
        self.method.check_states()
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
        if self.memory.sizes[-1]:
            self._record("on_store", self.method.stored_columns, [self.cursor.task])

    def on_task_end(self) -> None:
        if self.plan.memory_stages:
            self._reestimate_statistics()
        self.method.end_task()
        self.method.fitted = {}
        if self.plan.trains:
            with self._clock.paused():
                self._fit_readouts(self.tasks_at_hand)

    def _reestimate_statistics(self) -> None:
        count = sum(self.memory.sizes)
        if self.reestimate_batch_norm and count > 1:
            rows = torch.randperm(count, generator=generator(self.seed, "statistics", self.cursor.task))
            # Batches of one size, since each counts the same in the average.
            batches = rows.tensor_split(math.ceil(count / max(4, self._batch_size)))
            pool = self._pool(self.tasks_at_hand, with_columns=False)
            self.network.reestimate_statistics(batch.x for batch in pool.batches(list(batches)))
