"""The base class of `Classifier` and `Regressor`, which trains a whole stream of tasks in one `Trainer.fit`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from cl_replay.checkpoints import comparison
from cl_replay.checkpoints.history import Cursor, History, TrainingClock
from cl_replay.checkpoints.run_state import RunState
from cl_replay.common.files import printable
from cl_replay.common.seeding import derive_seed, generator, resolve_seed, seed_device
from cl_replay.data.stream import Stream
from cl_replay.errors import DivergedError, UsageError, require
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import Learner, TaskHooks
from cl_replay.replay.plan import Plan, PlannedStage, Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.recipe.stage_optimizer import StageOptimizer
from cl_replay.replay.similarity import Probe
from cl_replay.results.metric_table import MATRIX, stored_metrics
from cl_replay.settings.content import UNKNOWN, content_of
from cl_replay.settings.description import Configurable, describe, rebuild
from cl_replay.settings.groups import RECORDED_FLAGS
from cl_replay.training.epoch import Epoch, Loader
from cl_replay.training.flops import FlopMeter
from cl_replay.training.run_metrics import Rows, RunMetrics
from cl_replay.training.trainer import lightning_internals, processes
from cl_replay.training.trainer.monitors import Monitors
from cl_replay.training.trainer.setup import adapt_trainer, check_trainer, silence_stray_warnings
from cl_replay.training.training_log import TrainingLog

Evaluate = Literal["task", "stage", "epoch", "end", "never"]


class ContinualModule(Configurable, LightningModule, ABC):
    """Trains on each task in turn, and remembers its position so that a run can resume.

    Lightning sees one long sequence of epochs, and `_train_stream` says what happens between them. The position is
    kept in `cursor`, and the results so far are kept in `history`.

    Args:
        replay: The strategy, which plans the stages of each task.
        buffer: Decides which samples of old tasks are kept.
        recipes: The training settings for `learning` and `review` stages, and optionally for the `first_task`.
        evaluate: When to evaluate.
        seed: The seed of all random draws, or None for the one that was last given to `seed_everything`.
    """

    stream_class: ClassVar[type[Stream]]
    measure: ClassVar[str]
    """What the matrix holds: `accuracy` or `error`."""
    needs_float64 = False
    scenario: str | None = None
    evaluate_every: int | None = None
    asked_metrics: Mapping[str, bool] = {}
    """For each name in `model.metrics`, whether higher is better."""
    accept_changed_code = False
    """Set this to resume from a checkpoint even though your method's code has changed since it was written."""
    stream: Any
    settings: dict[str, Any]
    """The settings of the model, the data and the trainer, as plain data."""

    def __init__(
        self, replay: Strategy, buffer: Buffer, recipes: dict[str, Recipe], evaluate: Evaluate, seed: int | None
    ) -> None:
        super().__init__()
        require(
            type(self).configure_optimizers is ContinualModule.configure_optimizers,
            "each stage takes its optimizer from a recipe, which the results record: "
            "set model.learning.optimizer in place of overriding configure_optimizers",
        )
        for kind, recipe in recipes.items():
            recipe.check(f"model.{kind}")
        self.replay, self.buffer, self.recipes = replay, buffer, recipes
        self.learning, self.review = recipes["learning"], recipes["review"]
        self.evaluate, self.seed = evaluate, resolve_seed(seed)
        self.learner = Learner(replay, buffer, self.seed, has_recipes=True)
        self.memory = self.learner.memory
        self.cursor, self.history = Cursor(), History()
        self.stage_optimizer = StageOptimizer()
        self.content: dict[str, str] = {}
        self._initial_weights: dict[str, Tensor] = {}
        self._mid_epoch = False
        self._record: Callable[[Rows], None] | None = None
        # Each holds clean-up work, which is done after the current step, validation or fit.
        self._after_step, self._after_validation, self._after_fit = ExitStack(), ExitStack(), ExitStack()
        self._save_arguments()

    def _save_arguments(self) -> None:
        # If the constructor called this directly, Lightning would also collect the argument objects themselves.
        self.save_hyperparameters(describe(self.arguments()))

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    def __getstate__(self) -> dict[str, Any]:
        # These belong to a fit, and cannot be copied.
        of_the_fit = dict.fromkeys(["_stream_left", "_monitors", "training_log", "steps"])
        stacks = {name: ExitStack() for name in ("_after_step", "_after_validation", "_after_fit")}
        return super().__getstate__() | of_the_fit | stacks

    # What a subclass supplies, besides Lightning's steps and `val_dataloader`.

    @abstractmethod
    def epoch_batches(self) -> Sequence[Tensor]:
        """Returns the row numbers of each batch of the current epoch."""

    @abstractmethod
    def load_batches(self, batches: Sequence[Tensor]) -> Iterator[Any]: ...

    @abstractmethod
    def probe(self) -> Probe: ...

    @abstractmethod
    def measured_rows(self) -> Rows:
        """Returns each task's score in the evaluation that is just ending."""

    def check_before_training(self) -> None:
        """Called after any checkpoint has been loaded, and before the run gets a folder."""

    def on_task_start(self) -> None:
        """Called when a task arrives, before it is planned."""

    def on_epoch_trained(self) -> None:
        """Called after each complete epoch, before its validation."""

    def on_stage_end(self) -> None:
        """Called after a stage's last epoch, before its validation."""

    def on_task_stored(self) -> None:
        """Called after the task has entered the buffer, and before the plan's `memory_stages`."""

    def on_task_end(self) -> None:
        """Called after the task's last stage, before its validation."""

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        """Returns the parameter groups for the optimizer of a stage with this recipe."""
        require(recipe.backbone_lr is None, f"backbone_lr needs a backbone, and {type(self).__name__} has none")
        return [{"params": self.trained_parameters()}]

    def may_fuse(self) -> bool:
        """Whether the stage may use a fused optimizer."""
        # Lightning cannot clip for a fused optimizer under mixed precision.
        return self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val

    # The run.

    def _train_stream(self) -> Iterator[None]:
        """Goes through the stream from the cursor's position. At each `yield`, Lightning trains one epoch."""
        hooks = TaskHooks(self._plan_task, self._restart, self._store_task, self.on_task_end, self._react)
        while not self._is_stopping:
            is_planned = self.cursor.task < len(self.learner.plans)
            for stage, _ in self.learner.stages(hooks, self.cursor.stage if is_planned else None):
                self.cursor.stage = stage
                if not self.cursor.epoch:
                    self._monitors.reset(EarlyStopping)
                while self.cursor.epoch < self.stage_epochs and not self._monitors.has_stopped_early:
                    yield
                    self._close_epoch()
                self._close_stage()
            self._close_task()

    def _plan_task(self) -> None:
        self._monitors.reset(ModelCheckpoint)
        self.on_task_start()
        with self._planning():
            self.learner.plan(self.stream.sizes[self.cursor.task], self.probe())

    def _react(self) -> None:
        with self._planning():
            self.learner.react(self.probe())

    @contextmanager
    def _planning(self) -> Iterator[None]:
        """Counts the cost of any scores that are computed, and then records the task's plan as it now stands."""
        with self.flops.counting():
            yield
        self.history.plans[self.cursor.task :] = [self.plan.as_record()]

    def _restart(self) -> None:
        if not self.cursor.epoch:
            restart(self, self._initial_weights)
            self.stage_optimizer.forget()

    def _store_task(self) -> None:
        def labels(task: int) -> Tensor:
            return self.stream.labels(task).cpu()[self.learner.positions(task, self.stream.sizes[task])]

        with self._planning():
            self.learner.store(labels(self.cursor.task), self.probe(), labels)
        self.on_task_stored()

    def _close_epoch(self) -> None:
        loss = processes.mean(self.trainer.strategy, self.epoch.mean_loss())
        if not (math.isfinite(loss) and torch.nn.utils.get_total_norm(self.parameters()).isfinite()):
            raise DivergedError(
                f"training diverged (NaN or infinity) in task {self.cursor.task}, stage {self.cursor.stage + 1}, "
                f"epoch {self.cursor.epoch + 1}: lower model.{self.recipe_name}.lr, or the weight of any penalty"
            )
        self.stage_optimizer.end_epoch(loss)
        self.history.samples_trained += self.epoch.samples
        self.training_log.write({"train/epoch_loss": loss})
        self.cursor.epoch += 1
        self.on_epoch_trained()
        if self.evaluate == "epoch":
            self._validate(None)

    def _close_stage(self) -> None:
        self.stage_optimizer.finish()
        self.on_stage_end()
        self.cursor = Cursor(self.cursor.task, self.cursor.stage + 1)
        if self.evaluate == "stage":
            self._validate(self._record_stage)

    def _close_task(self) -> None:
        is_last = self.cursor.task + 1 == len(self.stream.sizes)
        if self.plan.trains and self.evaluate != "never" and (self.evaluate != "end" or is_last):
            self._validate(self.record_task)
        else:
            self.record_task({})
        self._mid_epoch = False
        self.clock.tick()
        self.trainer.should_stop |= self.finished
        # Save before the next task is planned, so that a run can be tested or forked from this point.
        for callback in self.trainer.checkpoint_callbacks:
            callback.on_train_epoch_end(self.trainer, self)

    def _record_stage(self, rows: Rows) -> None:
        row = History.padded(rows[MATRIX], len(self.stream.sizes))
        self.history.after_stage.append({"task": self.cursor.task, "stage": self.cursor.stage - 1, "row": row})

    def record_task(self, rows: Rows) -> None:
        """Adds a finished task's scores to the history, logs its metrics, and moves on to the next task."""
        self.history.add_rows(rows, len(self.stream.sizes))
        self.training_log.write(self.run_metrics.after_task(self.cursor.task))
        self.cursor = Cursor(self.cursor.task + 1)

    def _validate(self, record: Callable[[Rows], None] | None) -> None:
        """Validates between two epochs, so that a checkpoint which a callback saves here can be resumed."""
        was_stopping, self._mid_epoch = self.trainer.should_stop, False
        self.allow_validation(record)
        lightning_internals.run_validation(self.trainer)
        self._mid_epoch = True
        if self._monitors.has_stopped_early:
            self.trainer.should_stop = was_stopping  # Only the stage ends.

    def allow_validation(self, record: Callable[[Rows], None] | None) -> None:
        """Turns Lightning's validation on for one pass, whose scores are then given to `record`.

        If this is called inside an epoch, Lightning validates after the current step.
        """
        self._record, self.trainer.limit_val_batches, self.trainer.val_check_batch = record, 1.0, 1
        self._after_validation.enter_context(self.clock.paused())

    # Lightning's hooks for training, in the order of their calls.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        # The trainer is checked this early because `fit` soon replaces an unset `max_epochs` with 1000.
        if trainer is not None and trainer.state.fn:
            check_trainer(trainer)
            fitting = trainer.fit_loop
            fitting.max_epochs = -1
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        trainer, stream = self.trainer, self.trainer.datamodule
        require(
            isinstance(stream, self.stream_class),
            f"{type(self).__name__} needs datamodule={self.stream_class.__name__}(...), "
            f"not {type(stream).__name__}",
        )
        if stage == "fit" and self.learner.plans and hasattr(self, "stream"):
            require(
                stream.fingerprint == self.stream.fingerprint,
                "this model was trained on other data: build a new one",
            )
        self.stream, self.training_log = stream, TrainingLog(trainer)
        flags = {flag: getattr(trainer, flag) for flag in RECORDED_FLAGS}
        flags["gradient_clip_algorithm"] = getattr(flags["gradient_clip_algorithm"], "value", None)
        self.settings = describe({"model": self, "data": stream, "trainer": flags})
        if not (self.content and self.learner.plans):
            self.content = content_of(self, "model") | stream.content()
        self.learner.expect(len(stream.sizes))
        # Scores and features may differ between devices by rounding, and plans and memories must not.
        self.learner.agree = lambda decision: self.trainer.strategy.broadcast(decision)
        silence_stray_warnings()
        if stage == "fit":
            check_trainer(trainer)  # Again, with the callbacks of `configure_callbacks`.
            adapt_trainer(trainer)
            self._monitors = Monitors(trainer.callbacks, self.evaluate, self.evaluated_split)

    def configure_model(self) -> None:
        """Called once the model is built, and before a checkpoint's weights are loaded."""
        if self.replay.from_scratch and not self._initial_weights:
            restart(self, self._initial_weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Returns the current stage's optimizer. Do not override this: set the optimizer in a recipe.

        Lightning first calls this before there is a plan, and gets an optimizer that is never used. We make it call
        again at the start of each stage.
        """
        if self.stage_optimizer.running:
            return self.stage_optimizer.optimizer
        self.check_before_training()
        return self.learning.build_optimizer(self.parameters())

    def on_fit_start(self) -> None:
        require(not self._mid_epoch, "these weights are from inside an epoch: resume from last.ckpt")
        trainer = self.trainer
        trainer.should_stop, trainer.limit_val_batches = self.finished, 0
        self._after_fit.callback(setattr, trainer, "limit_val_batches", 1.0)
        # Each epoch seeds the global generators, so they get their earlier states back after the fit.
        gpus = [] if self.device.type == "cpu" else [self.device]
        self._after_fit.enter_context(torch.random.fork_rng(gpus, device_type=self.device.type))
        if trainer.is_global_zero and (summary := self.stream.summary_text()):
            print(summary, flush=True)
        for warning in self.stream.warnings():
            rank_zero_warn(printable(warning))
        self.clock, self.flops = TrainingClock(self.history), FlopMeter(self.history)

    def on_train_start(self) -> None:
        self._stream_left = self._train_stream()
        next(self._stream_left, None)

    def train_dataloader(self) -> Loader:
        batches = self.epoch_batches() if self._has_epoch else []
        return Loader(batches[: int(self.trainer.fast_dev_run) or None], self.load_batches)

    def on_train_epoch_start(self) -> None:
        trainer = self.trainer
        self._mid_epoch, self.epoch = True, Epoch(trainer.train_dataloader.batches)
        if not self.stage_optimizer.running:
            groups = self.parameter_groups(self.recipe)
            require(any(group["params"] for group in groups), "every weight is frozen, so nothing can be trained")
            steps = math.ceil(len(self.epoch.batches) / trainer.accumulate_grad_batches)
            self.stage_optimizer.start(
                self.stage_kind,
                self.recipe,
                groups,
                dict(self.named_parameters()),
                steps,
                self.may_fuse(),
                self.span,
            )
            trainer.strategy.setup_optimizers(trainer)
        seed_device(self.device, derive_seed(self.seed, "dropout", *self.cursor.seed_position, self.global_rank))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer, loss = self.trainer, outputs["loss"]
        # On the CPU, keeping a small tensor from every step would fragment the memory.
        loss = (loss.item() if loss.is_cpu else loss) * trainer.accumulate_grad_batches
        self.epoch.losses.append(loss)
        if not self.takes_step(batch_idx):
            return
        if trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0 and trainer.loggers:
            mean = processes.mean(trainer.strategy, loss)
            self.training_log.write({"train/loss": mean, "train/lr": self.stage_optimizer.lr})
        self.stage_optimizer.end_step(loss)

    def on_train_epoch_end(self) -> None:
        if len(self.epoch.losses) < len(self.epoch.batches):
            return  # Cut short by max_steps or max_time: a resume trains this epoch again.
        next(self._stream_left, None)
        self._mid_epoch = False
        self.clock.tick()

    def end_fit(self) -> None:
        """Undoes the changes that were made for this fit.

        Lightning does not tell a module when a fit fails, so in that case the stream calls this method.
        """
        for stack in (self._after_step, self._after_validation, self._after_fit):
            stack.close()

    on_fit_end = end_fit

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # Our batches are made on the device.
        return super().transfer_batch_to_device(batch, device, dataloader_idx) if self.trainer.predicting else batch

    # Lightning's hooks for evaluation.

    def on_validation_start(self) -> None:
        if not self.is_fitting:
            self.on_test_start()

    def on_validation_epoch_end(self) -> None:
        rows = self.measured_rows()
        values = self.run_metrics.of_evaluation(rows, self.tasks_learned)
        values = {key: value for key, value in values.items() if f"{self.measure}/" not in key}
        # During a fit, names without a prefix reach loggers only after a task, since W&B plots them by task.
        self.log_dict(values, logger=not self.is_fitting, sync_dist=True)
        self.log_for_split(values)
        if self.is_fitting and self._record:
            self._record(rows)

    def on_validation_end(self) -> None:
        self._after_validation.close()
        if self.is_fitting:
            self.trainer.limit_val_batches = 0

    def test_dataloader(self) -> Iterable[Any]:
        return self.val_dataloader()

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return self.validation_step(batch, batch_idx)

    def on_test_start(self) -> None:
        require(self.learner.learned_tasks(self.cursor.task), "this model has not finished training a task")

    def on_test_epoch_end(self) -> None:
        self.log_for_split(self.run_metrics.of_evaluation(self.measured_rows(), self.tasks_learned))

    def log_for_split(self, values: Mapping[str, float]) -> None:
        """Logs each value as `val/NAME`, or as `test/NAME` if the run has no validation split."""
        self.log_dict({f"{self.evaluated_split}/{key}": value for key, value in values.items()}, sync_dist=True)

    # Where the run stands.

    @property
    def finished(self) -> bool:
        """Whether every task of the stream has been trained."""
        return self.cursor.task == len(self.stream.sizes)

    @property
    def is_fitting(self) -> bool:
        return self.trainer.state.fn == "fit"

    @property
    def _is_stopping(self) -> bool:
        """Whether the trainer is about to stop, in which case the next task must not be planned."""
        return self.trainer.should_stop or 0 <= self.trainer.max_steps <= self.global_step

    @property
    def _has_epoch(self) -> bool:
        """Whether the cursor points into a stage of a planned task."""
        return self.cursor.task < len(self.learner.plans) and self.cursor.stage < len(self.plan.all_stages)

    @property
    def plan(self) -> Plan:
        """The plan of the current task."""
        return self.learner.plans[self.cursor.task]

    @property
    def stage(self) -> PlannedStage:
        """The stage that is being trained."""
        return self.plan.all_stages[self.cursor.stage]

    @property
    def stage_kind(self) -> str:
        return "review" if self.stage.is_review else "learning"

    @property
    def recipe_name(self) -> str:
        is_first = "first_task" in self.recipes and not self.cursor.task and not self.stage.is_review
        return "first_task" if is_first else self.stage_kind

    @property
    def recipe(self) -> Recipe:
        """The current stage's recipe, with any changes that a `CustomStage` makes."""
        recipe, changes = self.recipes[self.recipe_name], self.stage.settings.get("recipe")
        return replace(recipe, **rebuild(changes, "a stage's recipe")) if changes else recipe

    @property
    def span(self) -> range:
        """The recipe's epochs that this stage trains. That is all of them, unless a `CustomStage` has a `span`."""
        ends = self.stage.settings.get("span", (0, 1))
        span = range(*(math.ceil(round(end * self.recipe.epochs, 6)) for end in ends))
        require(
            span,
            f"model.{self.recipe_name}.epochs is too few to divide among {type(self.replay).__name__}'s stages",
        )
        return span

    @property
    def stage_epochs(self) -> int:
        return 1 if self.trainer.fast_dev_run else len(self.span)

    @property
    def tasks_learned(self) -> int:
        """How many tasks an evaluation covers: the finished ones, and during `fit` also the current one."""
        return self.cursor.task + self.is_fitting

    @property
    def evaluated_split(self) -> str:
        return "test" if self.stream.evaluated_on == "test" else "val"

    def takes_step(self, batch_idx: int) -> bool:
        """Whether the optimizer steps after this batch, or its gradient is only accumulated."""
        done = batch_idx + 1
        return done % self.trainer.accumulate_grad_batches == 0 or done == len(self.epoch.batches)

    def epoch_generator(self, purpose: str) -> torch.Generator:
        """Returns a generator that is seeded by the run's seed, this purpose and the current epoch."""
        return generator(self.seed, purpose, *self.cursor.seed_position)

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    # Results.

    @property
    def readout_names(self) -> list[str]:
        """The names of the readouts that are measured. The first gives the run's main results."""
        return ["Head"]

    @property
    def run_metrics(self) -> RunMetrics:
        stored = stored_metrics(self.measure, self.scenario, bool(self.evaluate_every), self.asked_metrics)
        return RunMetrics(self.history, self.measure, stored, self.readout_names)

    def metrics(self) -> dict[str, float | None]:
        """Returns ACC, BWT and the other metrics of the run so far, by their keys in `results.json`.

        Accuracies are fractions. A metric is None if it is undefined, as BWT is after only one task.
        """
        return self.run_metrics.of()

    def notes(self) -> list[str]:
        """Returns the warnings that a reader of the results should see."""
        notes = [f"{name} cannot be compared between runs." for name, x in self.content.items() if x == UNKNOWN]
        for kind, recipe in self.recipes.items():
            notes += recipe.notes(f"model.{kind}")
        return self.stream.warnings() + notes

    def memory_bytes(self) -> int:
        return sum(self.memory.sizes) * self.stream.sample_bytes

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        lightning_internals.close_epoch(checkpoint)
        self.run_state().write_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = RunState.of(checkpoint, self.trainer.ckpt_path)
        if self.is_fitting:
            return self.go_on_from(saved)
        if self.trainer.datamodule is None:
            comparison.check_for_inference(saved, {"model": describe(self)})
        else:
            comparison.check_for_inference(saved, self.settings, self.stream.fingerprint)
        self.load_run_state(saved)

    def go_on_from(self, parent: RunState) -> None:
        """Resumes or forks from a checkpoint, and records any allowed change of settings or code."""
        changed = comparison.check_for_training(
            parent, self.settings, self.stream.fingerprint, self.content, self.accept_changed_code
        )
        self.load_run_state(parent)
        if any(name.startswith("model.replay") for name in changed):
            comparison.check_fork(parent, self.learner)
        if changed:
            require(
                not (parent.is_fork_point and self.finished),
                f"this checkpoint is from after the last task, so changing {', '.join(changed)} would train "
                "nothing: fork from an earlier one",
            )
            self.history.forks.append({"at_task": self.cursor.task, "changed": changed})
            self.history.before_forks.append({"model": parent.settings["model"], "content": parent.content})
        # A file that is gone keeps the digest that it had.
        self.content = comparison.outside(parent.content, changed) | self.content

    def run_state(self) -> RunState:
        return RunState(
            settings=self.settings,
            content=self.content,
            fingerprint=self.stream.fingerprint,
            cursor=self.cursor,
            mid_epoch=self._mid_epoch,
            history=self.history,
            buffer=describe(self.memory.buffer),
            memory=self.memory.state_dict(),
            initial_weights=self._initial_weights,
            optimizer=self.stage_optimizer.state_dict(),
        )

    def load_run_state(self, saved: RunState) -> None:
        """Loads everything in a checkpoint except the weights."""
        self.cursor, self._mid_epoch, self.history = saved.cursor, saved.mid_epoch, saved.history
        self.learner.plans = list(map(Plan.from_record, saved.history.plans))
        self._initial_weights = saved.initial_weights or self._initial_weights
        self.memory.load_state_dict(saved.memory)
        if saved.optimizer is not None:
            self.stage_optimizer.load_state_dict(saved.optimizer)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", **overrides: Any
    ) -> Self:
        """Rebuilds a trained module from its checkpoint, in evaluation mode.

        Its data is not needed.

        Args:
            checkpoint_path: A checkpoint, such as a run's `last.ckpt`.
            map_location: The device to put the module on.
            **overrides: Constructor arguments that replace the stored ones. You must pass any argument that was an
                arbitrary object, such as an `nn.Module`, because a checkpoint does not store those.
        """
        saved = RunState.read(checkpoint_path)
        arguments = saved.arguments("model") | overrides
        return (
            cls(**{name: rebuild(value, name) for name, value in arguments.items()}).restore(saved).to(map_location)
        )

    def restore(self, saved: RunState) -> Self:
        """Loads a checkpoint's state and weights for inference, without a trainer."""
        self.load_run_state(saved)
        try:
            self.load_state_dict(saved.weights, assign=True)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise UsageError(f"the checkpoint's weights do not fit this model: {first}") from error
        return self.eval()
