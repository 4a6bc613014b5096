"""A classifier's training step, from top to bottom."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cl_replay.errors import UsageError, require
from cl_replay.models.heads import IdleHeads
from cl_replay.replay.access import Batch, Outputs, Step, View
from cl_replay.replay.columns import joined
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import generator
from cl_replay.training.classification.dropped_writes import LentColumns, StrayWeights
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import BUFFER, RETRIEVAL
from cl_replay.training.classification.step_memory import LiveMemory
from cl_replay.training.flops import StepFlops

if TYPE_CHECKING:
    from cl_replay.training.classifier import Classifier


class StageRun:
    """An epoch of a stage. Each step calls `retrieve`, `loss`, `change_gradient`, `after_step` and `observe`."""

    def __init__(self, module: "Classifier") -> None:
        method, network, samples, task = module.method, module.network, module.samples, module.cursor.task
        self.module, self.method, self.epoch = module, method, module.epoch
        self.optimizer = module.stage_optimizer
        self.parameters = module.trained_parameters()
        self.forward = Forward(network, task, method, module.trainer.strategy, module.compiles)
        self.idle_heads = IdleHeads(network.heads, method.idle_outputs(network, module.stage))
        self.samples, self.pool = samples, samples.pool(module.stage_positions())
        self.memory = samples.step_memory(module.stage, is_filled=module.retrieves)
        self.retrieval = method.retrieval if module.retrieves and module.replay.replays else None
        self.steps = {key: self._step_for(key) for key in method.keys_in_steps}
        # An online buffer is offered each sample once, in the task's first epoch.
        self._observes = isinstance(self.memory, LiveMemory) and not self.memory.slots.offered
        self._labels = module.stream.labels(task).cpu()
        self._scales_loss = getattr(module.trainer.precision_plugin, "scaler", None) is not None
        self._unsynced = [each for each in self.parameters if each in module.unknown_to_ddp]
        self.flops = StepFlops()
        self._is_skipped = False
        self._replayed: Batch | None = None
        self._latest: Outputs | None = None
        self._lent = LentColumns()
        self._stray: StrayWeights | None = None

    def batches(self, batches: list[Tensor]) -> Iterator[Batch]:
        return self.pool.batches(batches, self.module.epoch_generator("augment"))

    # A step, in the order of the calls.

    def retrieve(self, batch: Batch) -> None:
        size, replayable = self.memory.size, len(self.memory.replayable)
        # Draws from a memory of over 256 samples are taken to be of one size.
        self.flops.begin((batch.y.shape[0], min(size, 256), min(replayable, 256)))
        for step in self.steps.values():
            step.batch, step.lr = batch, self.optimizer.optimizer.param_groups[0]["lr"]
            step.memory_size, step.replayable = size, replayable
        if self._lent:
            self._lent.watch(batch.columns)
        self._replayed = None
        if self.retrieval is not None and replayable:
            with self._trying() if self.retrieval.needs_network else nullcontext():
                picked = self.retrieval.pick(self.steps[RETRIEVAL])
            require(isinstance(picked, Batch), f"{type(self.retrieval).__name__}.pick must return a Batch")
            self.epoch.extra_samples += picked.y.shape[0]
            self._replayed = picked if picked.y.shape[0] else None

    def loss(self, batch: Batch) -> Tensor:
        passes = [batch]
        if self.retrieval is not None and self._replayed is not None:
            whole = joined(batch, self._replayed)
            if self._lent:
                self._lent.watch(whole.columns)
            passes = [whole] if self.retrieval.loss == "mean" else [batch, self._replayed]
            for step in self.steps.values():
                step.batch = whole
        if self.method.batch_changers:
            passes = [self._changed(each) for each in passes]
        self._latest = self.forward(passes[0])
        loss = self._objectives(self._latest)
        for other in passes[1:]:
            loss = loss + self._objectives(self.forward(other))
        if self._stray is None:
            self._stray = StrayWeights(loss, self.optimizer.optimizer, self.method.states.values())
        return loss

    def _changed(self, batch: Batch) -> Batch:
        for key, part in self.method.batch_changers.items():
            batch = part.change_batch(batch, self.steps[key])
            require(isinstance(batch, Batch), f"{type(part).__name__}.change_batch must return a Batch")
        return batch

    def _objectives(self, outputs: Outputs) -> Tensor:
        total = None
        for key, term in self.method.terms:
            outputs.step = self.steps[key]
            total = term(outputs) if total is None else total + term(outputs)
        require(isinstance(total, Tensor) and total.numel() == 1, "an objective must give one number for a batch")
        assert isinstance(total, Tensor)
        return total.squeeze() if total.ndim else total

    def change_gradient(self) -> None:
        for parameter in self._unsynced:
            if parameter.grad is not None:
                parameter.grad = self.module.trainer.strategy.reduce(parameter.grad.contiguous(), reduce_op="mean")
        # The loss scaler skips a step whose gradient has overflowed.
        self._is_skipped = self._scales_loss and not all(
            each.grad.isfinite().all() for each in self.parameters if each.grad is not None
        )
        if self._is_skipped:
            return
        for key, update in self.method.updates.items():
            update.gradient(self.steps[key])
        self.idle_heads.note_gradient()
        self.optimizer.match_layouts()

    def after_step(self) -> None:
        if self.method.updates and not self._is_skipped:
            with torch.no_grad(), self.idle_heads.restored():
                for key, update in self.method.updates.items():
                    update.after_step(self.steps[key])

    def observe(self, batch: Batch, number: int) -> None:
        """Offers the new rows to an online buffer, after their last step."""
        if self._observes and (number + 1) % self.method.retrieval.steps == 0:  # type: ignore[union-attr]
            assert isinstance(self.memory, LiveMemory)
            positions, step = self.epoch.batches[number], self.steps.get(BUFFER)
            with self._trying() if step else nullcontext():
                labels = self._labels.index_select(0, positions)
                taken = self.module.memory.observe(positions, labels, step and replace(step, batch=batch))
            if taken:
                self.memory.note(taken, self.method.record("on_store", len(positions), partial(self._view, batch)))
        self.flops.end()
        if self._lent:
            self._lent.check_unchanged()

    def close(self) -> None:
        """When the epoch ends, or is cut short."""
        self.flops.end()
        self.epoch.flops = self.flops.total
        self.module.memory.follow_slots()
        self.idle_heads.restore()
        self.method.check_states()
        if self._stray:
            self._stray.check_moved()

    # What a step offers to the parts.

    def _step_for(self, key: str) -> Step:
        rng = self.module.epoch_generator(key)
        return Step(
            network=self.forward.network,
            parameters=self.parameters,
            task=self.forward.task,
            is_review=self.module.planned_stage.is_review,
            state=self.method.state_of(key, self.module.device),
            generator=rng,
            memory_size=self.memory.size,
            draw=partial(self._draw, self.memory.draw, rng=rng),
            draw_replayable=partial(self._draw, self.memory.draw_replayable, rng=rng),
            kept=partial(self._draw, self.memory.take, rng=rng),
            again=partial(self._again, rng=rng),
            outputs=self._outputs,
            loss=self._loss_of,
            gradient=self._gradient,
            stepped=partial(self.optimizer.stepped, self.parameters, clip=self._clip),
            module=self.method.module_of(key, self.forward.network),
            log=self.module.log_later,
            write=self._write,
        )

    def _write(self, name: str, batch: Batch | Outputs, values: Tensor) -> None:
        self.samples.write([self.pool, self.memory.pool], name, batch, values)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """What a retrieval or a buffer tries out is not trained on, so it moves neither the count nor BatchNorm."""
        count, statistics = self.epoch.extra_samples, [(x, x.clone()) for x in self.forward.statistics.values()]
        yield
        self.epoch.extra_samples = count
        for own, before in statistics:
            own.copy_(before)

    def _draw(self, draw: Callable[[Any, torch.Generator], Batch], which: Any, rng: torch.Generator) -> Batch:
        batch = draw(which, rng)
        if self._lent:
            self._lent.watch(batch.columns)
        return batch

    def _again(self, batch: Batch | Outputs, augmented: bool = True, *, rng: torch.Generator) -> Batch:
        if batch.ids is None:
            raise UsageError("again needs a batch that the run gave, or rows of one by batch.take")
        tasks = batch.task if isinstance(batch, Batch) else batch.tasks
        x = self.module.stream.view(batch.ids, rng if augmented else None)
        return Batch(x, batch.y, tasks, batch.replayed, batch.columns, ids=batch.ids)

    def _outputs(self, batch: Batch, parameters: list[Tensor] | None = None) -> Outputs:
        if torch.is_grad_enabled():
            self.epoch.extra_samples += len(batch.y)
        if parameters is None:
            return self.forward(batch)
        names: dict[nn.Parameter, str] = {own: name for name, own in self.forward.network.named_parameters()}
        return self.forward(batch, {names[own]: x for own, x in zip(self.parameters, parameters, strict=True)})

    def _loss_of(self, batch: Batch, parameters: list[Tensor] | None = None) -> Tensor:
        return self._objectives(self._outputs(self._changed(batch), parameters))

    @torch.enable_grad()
    def _gradient(self, batch: Batch) -> list[Tensor]:
        parts = list(torch.autograd.grad(self._loss_of(batch), self.parameters, materialize_grads=True))
        if self.forward.processes == 1:
            return parts
        whole = self.module.trainer.strategy.reduce(torch.cat([x.flatten() for x in parts]), reduce_op="mean")
        return [flat.view_as(x) for flat, x in zip(whole.split([x.numel() for x in parts]), parts, strict=True)]

    def _clip(self, optimizer: torch.optim.Optimizer) -> None:
        trainer = self.module.trainer
        self.module.clip_gradients(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    @contextmanager
    def _view(self, batch: Batch, key: str) -> Iterator[View]:
        """Of the step's new rows, with the answers of its own forward pass."""
        module, task = self.module, self.forward.task

        def answer(given: Batch) -> Outputs:
            is_known = given is batch and not self.method.batch_changers and not torch.is_grad_enabled()
            if is_known and self._latest is not None:
                return self._latest.take(slice(len(batch.y)))
            with evaluating(module.network):
                return self.forward(given)

        step = self.steps.get(key)
        rng = step.generator if step else generator(module.seed, f"on_store {key}", module.global_step)
        state, learned = self.method.state_of(key, module.device), [*range(task + 1)]
        view = View(module.network, task, learned, state, rng, lambda *_: iter([batch]), answer, module.device)
        view.module, view.size = self.method.module_of(key, module.network), len(batch.y)
        view.log, view.write, view.only = module.log_later, self._write, _refuse_only
        with torch.no_grad():
            yield view


def _refuse_only(which: str) -> View:
    raise UsageError("with an online buffer, on_store sees the step's new rows alone: use view.only in after_task")
