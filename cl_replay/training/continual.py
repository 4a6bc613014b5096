"""A whole stream of tasks as one `Trainer.fit`: the loop that the classifier and the regressor share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from cl_replay.content import content_of
from cl_replay.errors import require
from cl_replay.metric_table import MATRIX
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import GlobalGenerators, derive_seed, generator
from cl_replay.training import guards, lightning_internals
from cl_replay.training.history import Cursor, Row, TrainingClock
from cl_replay.training.run_state import RunState


@dataclass
class Epoch:
    """A loader that gives the same batches however often Lightning starts it."""

    length: int
    start: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class ContinualModule(RunState):
    """Asks the strategy for a plan at each task, and trains its stages one epoch at a time."""

    other_rows: dict[str, list[float]]
    """What the last `measure_tasks` found for `History.other_matrices`."""
    extra_samples: int
    """The rows that were trained on in this epoch besides those of its batches."""
    _callers_rng: GlobalGenerators | None = None

    # What an engine supplies.

    @abstractmethod
    def load_batches(self, batches: list[Tensor]) -> Iterator[Any]:
        """The data of each batch of row numbers. Rows count through `self.stage_positions()`."""

    @abstractmethod
    def batch_loss(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def probe(self) -> Probe: ...

    @abstractmethod
    def measure_tasks(self, count: int) -> list[float]:
        """The accuracy or error on each of the first `count` tasks."""

    def on_task_start(self) -> None:
        """Before the task is planned."""

    def on_task_stored(self) -> None:
        """After the task has entered the memory, and before any stage on the memory alone."""

    def on_task_end(self) -> None:
        """After the task's last stage, and before it is evaluated."""

    # Lightning's hooks, in the order of their calls.

    def setup(self, stage: str) -> None:
        stream = self.trainer.datamodule  # type: ignore[attr-defined]
        wanted = f"{type(self).__name__} needs datamodule={self.stream_class.__name__}(...)"
        require(isinstance(stream, self.stream_class), f"{wanted}, not {type(stream).__name__}")
        if stage == "fit" and self.learner.plans and hasattr(self, "stream"):
            require(
                stream.fingerprint == self.stream.fingerprint, "this model has begun on other data: build a new one"
            )
        self.stream = stream
        self.adopt_changed_choices()
        if not (self.content and self.learner.plans):
            self.content = self.read_content() | content_of(type(stream), "data")
        self.learner.expect(len(stream.sizes))
        # Scores and features may differ between devices by rounding, and plans and memories must not.
        self.learner.agree = self._first_ranks
        guards.silence_stray_warnings()
        if stage == "fit":
            guards.check_trainer(self.trainer)
            guards.adapt_trainer(self.trainer)

    def configure_model(self) -> None:
        """Called once the model is built, and before a checkpoint's weights are loaded."""
        if self.replay.from_scratch and not self._initial_weights:
            restart(self, self._initial_weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._stage_optimizer.running:
            return self._stage_optimizer.optimizer
        # Lightning wants one before there is a plan. It never takes a step.
        return torch.optim.SGD(self.parameters())

    def on_fit_start(self) -> None:
        require(not self._mid_epoch, "these weights are from inside an epoch: resume from last.ckpt")
        self.trainer.should_stop = self.finished
        if self.trainer.is_global_zero and (summary := self.stream.summary_text()):
            print(summary, flush=True)
        for warning in self.stream.warnings():
            rank_zero_warn(warning)
        self._clock = TrainingClock(self.history)
        self._callers_rng = GlobalGenerators(self.device)

    def train_dataloader(self) -> Any:
        if self.finished:
            return Epoch(1, lambda: iter(()))  # Never read, but Lightning warns of an empty loader.
        while len(self.learner.plans) == self.cursor.task:
            self._plan_task()
            self._go_to_stage(0)
        batches = self._batches = self.epoch_batches()[: int(self.trainer.fast_dev_run) or None]  # type: ignore[attr-defined]
        self._batch_sizes = [len(batch) for batch in batches]
        return Epoch(len(batches), lambda: self.load_batches(batches))

    def epoch_batches(self) -> list[Tensor]:
        return self.recipe.batches(*self.learner.count_rows(self.planned_stage), self.epoch_generator("shuffle"))

    def epoch_generator(self, purpose: str) -> torch.Generator:
        return generator(self.seed, purpose, *self.cursor.seed_position)

    def on_train_epoch_start(self) -> None:
        if not self._stage_optimizer.running:
            steps = math.ceil(len(self._batch_sizes) / self.trainer.accumulate_grad_batches)
            groups = self.parameter_groups(self.recipe)
            self._stage_optimizer.start(self.stage_kind, self.recipe, groups, self, steps, self.may_fuse())
            self.trainer.strategy.setup_optimizers(self.trainer)
        assert self._callers_rng is not None
        self._callers_rng.seed(derive_seed(self.seed, "dropout", *self.cursor.seed_position, self.global_rank))
        self._losses: list[Tensor] = []
        self.extra_samples = 0
        self._batches_done = 0
        self._mid_epoch = True

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        require(recipe.backbone_lr is None, f"backbone_lr needs a backbone, and {type(self).__name__} has none")
        return [{"params": self.trained_parameters()}]

    def may_fuse(self) -> bool:
        # Lightning cannot clip for a fused optimizer under mixed precision.
        return self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val

    def tensors_of_each_process(self) -> Iterator[Tensor]:
        """Those that DDP does not keep equal, such as BatchNorm's statistics. The first process's values win."""
        return self.buffers()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.batch_loss(batch)
        # By position, because some optimizers evaluate a batch more than once.
        self._losses[batch_idx:] = [loss.detach()]
        self._batches_done = batch_idx + 1
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        rate = self._stage_optimizer.optimizer.param_groups[0]["lr"]
        super().optimizer_step(*args, **kwargs)
        self._stage_optimizer.advance_schedule("step", self._losses[-1])
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        step = self.global_step + 1  # Lightning counts this step once we return.
        if every and step % every == 0 and self.trainer.loggers:
            loss = self.trainer.strategy.reduce(self._losses[-1].clone())
            self._log({"train/loss": float(loss), "train/lr": float(rate)}, step)

    def on_train_epoch_end(self) -> None:
        if self._batches_done < len(self._batch_sizes):
            return  # Cut short by max_steps or max_time: a resume trains this epoch again.
        self._close_epoch()
        self.cursor.epoch += 1
        if self.cursor.epoch == self.stage_epochs:
            self._close_stage()
        self._mid_epoch = False
        self._clock.tick()
        self.trainer.should_stop |= self.finished

    def on_fit_end(self) -> None:
        if self._callers_rng is not None:
            self._callers_rng.restore()
            self._callers_rng = None

    on_failure = on_fit_end

    def test_dataloader(self) -> range:
        return range(1)  # One step, in which `measure_tasks` runs its own loop.

    def test_step(self, batch: Any, batch_idx: int) -> None:
        count = self.cursor.task
        require(self.learned_tasks(count), "there is nothing to test: this model has not finished training a task")
        self.other_rows = {}
        rows = {MATRIX: self.measure_tasks(count), **self.other_rows}
        values: dict[str, float | None] = {}
        for readout in self.readout_names:
            prefix = self.prefix_of(readout)
            own = {name: [_padded(rows.get(prefix + name, []), count)] * count for name in self.matrices()}
            metrics = self.metrics_of(own, readout)
            values |= {prefix + m.key: metrics[m.key] for m in self.stored_metrics if m.of_last_row}
            values |= {prefix + name: value for name, value in self._by_task(own[MATRIX][-1]).items()}
        self.log_dict({f"test/{key}": value for key, value in values.items() if value is not None}, batch_size=1)

    def learned_tasks(self, count: int) -> list[int]:
        """The tasks that the plans of the first `count` tasks have trained."""
        plans = self.learner.plans[:count]
        return sorted(set().union(*(stage for plan in plans for stage in (*plan.stages, *plan.memory_stages))))

    # The steps between epochs.

    def _plan_task(self) -> None:
        self.adopt_changed_choices()
        self.on_task_start()
        if self.cursor.task == 0 and self.measures_ahead:
            self.history.untrained = self._measure(len(self.stream.sizes))
        plan = self.learner.plan(self.stream.sizes[self.cursor.task], self.probe())
        self.history.plans.append(plan.as_record())

    def _go_to_stage(self, number: int) -> None:
        """Do what is due before the stage of this number, or close the task if it has no such stage."""
        task = self.cursor.task
        if number == len(self.plan.stages):
            self.learner.store(self._labels_at_hand(task), self.probe(), self._labels_at_hand)
            self.history.plans[task] = self.plan.as_record()
            self.on_task_stored()
        if number == len(self.stages):
            self._close_task()
            return
        if not any(self.learner.count_rows(self.plan.all_stages[number])):
            self._go_to_stage(number + 1)  # An online buffer has dropped all that this review was to train on.
            return
        if number == 0 and self.plan.from_scratch:
            restart(self, self._initial_weights)
            self._stage_optimizer.forget()
        self.cursor = Cursor(task, number)

    def _labels_at_hand(self, task: int) -> Tensor:
        return self.stream.labels(task).cpu()[self.positions(task)]

    def _first_ranks(self, decision: Any) -> Any:
        return self.trainer.strategy.broadcast(decision)

    def _close_epoch(self) -> None:
        sizes = torch.tensor(self._batch_sizes)
        mean = (torch.stack(self._losses).cpu().double() * sizes).sum() / sizes.sum()
        self.epoch_loss = float(self.trainer.strategy.reduce(mean.float().to(self.device)))
        weights_finite = torch.stack([parameter.detach().sum() for parameter in self.parameters()]).isfinite().all()
        require(
            math.isfinite(self.epoch_loss) and weights_finite,
            f"training diverged (NaN or infinity) in task {self.cursor.task}, stage {self.cursor.stage + 1}, "
            f"epoch {self.cursor.epoch + 1}: lower model.{self.stage_kind}.lr",
        )
        self._stage_optimizer.advance_schedule("epoch", self.epoch_loss)
        self.history.samples_trained += sum(self._batch_sizes) + self.extra_samples
        self._log({"train/epoch_loss": self.epoch_loss})
        if self.trainer.world_size > 1:
            for tensor in self.tensors_of_each_process():
                torch.distributed.broadcast(tensor, src=0)

    def _close_stage(self) -> None:
        self._stage_optimizer.finish()
        task, stage = self.cursor.task, self.cursor.stage
        if self.evaluate == "stage":
            with self._validating():
                self.history.after_stage.append({"task": task, "stage": stage, "row": self._measure_row()})
                self._show_callbacks(self.history.after_stage[-1]["row"])
        self._go_to_stage(stage + 1)

    def _close_task(self) -> None:
        task, count = self.cursor.task, len(self.stream.sizes)
        self.on_task_end()
        with self._validating() if self._is_due() else nullcontext():
            self.history.matrix.append(self._measure_row())
            for name, row in self.other_rows.items():
                rows = self.history.other_matrices.setdefault(name, [])
                rows += [_padded([], count) for _ in range(len(rows), task)]
                rows.append(_padded(row, count))
            self._log(self.task_values(task))
            self.cursor, self._mid_epoch = Cursor(task + 1), False  # A callback may save a checkpoint now.

    def _is_due(self) -> bool:
        is_last = self.cursor.task + 1 == len(self.stream.sizes)
        return self.plan.trains and self.evaluate != "never" and (self.evaluate != "end" or is_last)

    def _validating(self) -> AbstractContextManager[None]:
        return lightning_internals.validating(self.trainer)

    def _show_callbacks(self, row: Row | list[float]) -> None:
        """After an evaluation inside a task, so that a callback does not read the last task's figure."""
        values = [math.nan if value is None else value for value in row[: self.cursor.task + 1]]
        self.trainer.callback_metrics[self.stored_metrics[0].key] = torch.tensor(values).mean()

    def _measure_row(self) -> Row:
        count = len(self.stream.sizes)
        self.other_rows = {}
        row = self._measure(min(count, self.cursor.task + 1 + self.measures_ahead)) if self._is_due() else []
        return _padded(row, count)

    def _measure(self, count: int) -> list[float]:
        with self._clock.paused():
            return [] if self.evaluate == "never" else self.measure_tasks(count)

    def _log(self, values: dict[str, float], step: int | None = None) -> None:
        # Straight to the loggers: `self.log` is slow, and rounds to single precision.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=step or self.global_step)


def _padded(row: list[float], count: int) -> Row:
    return [*(None if math.isnan(value) else value for value in row), *[None] * (count - len(row))]
