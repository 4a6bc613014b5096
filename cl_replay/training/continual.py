"""A whole stream of tasks as one `Trainer.fit`: the loop that the classifier and the regressor share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from cl_replay.content import UNKNOWN, content_of
from cl_replay.data.stream import Stream
from cl_replay.errors import DivergedError, UsageError, require
from cl_replay.metric_table import MATRIX, Metric, stored_metrics
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import Learner, TaskHooks
from cl_replay.replay.plan import Plan, PlannedStage, Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import GlobalGenerators, derive_seed, generator, resolve_seed
from cl_replay.setting_table import RECORDED, names
from cl_replay.settings import Configurable, describe, rebuild
from cl_replay.training import checkpoints, comparison, guards, lightning_internals
from cl_replay.training.epoch import Epoch
from cl_replay.training.flops import FlopCounter
from cl_replay.training.history import Cursor, History, Row, TrainingClock
from cl_replay.training.optimization import StageOptimizer
from cl_replay.training.run_metrics import MatrixMaker, RunMetrics

Evaluate = Literal["task", "stage", "end", "never"]


class ContinualModule(Configurable, LightningModule, ABC):
    """Moves a cursor through the stream, one of Lightning's epochs at a time. `_train_stream` is the whole run."""

    stream_class: ClassVar[type[Stream]]
    measure: ClassVar[str]
    """What the matrix holds: `accuracy` or `error`."""
    needs_float64 = False
    scenario: str | None = None
    evaluate_every: int | None = None
    first_task: Recipe | None = None
    asked_metrics: Mapping[str, bool] = {}
    """For each name in `model.metrics`, whether higher is better."""
    accept_changed_code = False
    """Whether to go on from a checkpoint although a method's code or attributes have changed since."""
    stream: Any
    learner: Learner

    def __init__(
        self,
        replay: Strategy,
        buffer: Buffer,
        learning: Recipe,
        review: Recipe,
        evaluate: Evaluate,
        seed: int | None,
    ) -> None:
        super().__init__()
        self.replay, self.buffer, self.learning, self.review = replay, buffer, learning, review
        self.evaluate, self.seed = evaluate, resolve_seed(seed)
        self.content: dict[str, str] = {}
        self.cursor = Cursor()
        self.history = History()
        self.stage_optimizer = StageOptimizer()
        self.clock = TrainingClock(self.history)
        self.epoch = Epoch([], iter)
        self.epoch_loss: float | None = None
        self.other_rows: dict[str, list[float]] = {}
        """What the last `measure_tasks` found for `History.other_matrices`."""
        self._to_log: dict[str, Tensor | float] = {}
        self._initial_weights: dict[str, Tensor] = {}
        self._mid_epoch = False
        self._stream_left: Iterator[None] | None = None
        self._callers_rng: GlobalGenerators | None = None
        self._matrix_of = MatrixMaker()
        self.assemble()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stream_left": None}  # A generator cannot be copied.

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

    def on_task_measured(self) -> None:
        """After the task's row has joined the matrix."""

    def epoch_batches(self) -> list[Tensor]:
        return self.recipe.batches(*self.learner.count_rows(self.planned_stage), self.epoch_generator("shuffle"))

    def parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        require(recipe.backbone_lr is None, f"backbone_lr needs a backbone, and {type(self).__name__} has none")
        return [{"params": self.trained_parameters()}]

    def may_fuse(self) -> bool:
        # Lightning cannot clip for a fused optimizer under mixed precision.
        return self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val

    def tensors_of_each_process(self) -> Iterator[Tensor]:
        """The tensors that DDP does not keep equal, such as BatchNorm's statistics."""
        return self.buffers()

    # The run.

    def _train_stream(self) -> Iterator[None]:
        """From the cursor on. At each `yield`, Lightning may save a checkpoint, and trains the cursor's epoch."""
        hooks = TaskHooks(self._plan_task, self._restart, self._store_task, self.on_task_end)
        for task in range(self.cursor.task, len(self.stream.sizes)):
            resumed_at = self.cursor.stage if task < len(self.learner.plans) else None
            for stage, _ in self.learner.stages(hooks, resumed_at):
                self.cursor = Cursor(task, stage, self.cursor.epoch)
                while self.cursor.epoch < self.stage_epochs:
                    yield
                    self._close_epoch()
                self.stage_optimizer.finish()
                self._close_stage()
            self._close_task()
            yield  # The next task is not yet planned, so a run can be forked from here.

    def _plan_task(self) -> None:
        self.on_task_start()
        if self.cursor.task == 0 and self.measures_ahead and self.evaluate != "never":
            with self.clock.paused():
                self.history.untrained = self.measure_tasks(len(self.stream.sizes))
        with self.counting_flops():
            plan = self.learner.plan(self.stream.sizes[self.cursor.task], self.probe())
        self.history.plans.append(plan.as_record())

    def _restart(self) -> None:
        if not self.cursor.epoch:
            restart(self, self._initial_weights)
            self.stage_optimizer.forget()

    def _store_task(self) -> None:
        def labels(task: int) -> Tensor:
            return self.stream.labels(task).cpu()[self.positions(task)]

        with self.counting_flops():
            self.learner.store(labels(self.cursor.task), self.probe(), labels)
        self.history.plans[-1] = self.plan.as_record()
        self.on_task_stored()

    def _close_epoch(self) -> None:
        self.epoch_loss = float(self.trainer.strategy.reduce(self.epoch.mean_loss().to(self.device)))
        weights_finite = torch.nn.utils.get_total_norm(self.parameters(), 1).isfinite()
        if not (math.isfinite(self.epoch_loss) and weights_finite):
            raise DivergedError(
                f"training diverged (NaN or infinity) in task {self.cursor.task}, stage {self.cursor.stage + 1}, "
                f"epoch {self.cursor.epoch + 1}: lower model.{self.recipe_name}.lr, or the weight of any penalty",
            )
        self.stage_optimizer.advance_schedule("epoch", self.epoch_loss)
        self.history.samples_trained += sum(map(len, self.epoch.batches)) + self.epoch.extra_samples
        flops = torch.tensor(self.epoch.flops, device=self.device if self.trainer.world_size > 1 else None)
        self.history.add_flops(int(self.trainer.strategy.reduce(flops, reduce_op="sum")))
        self.log_values({"train/epoch_loss": self.epoch_loss, **self._due_values()})
        self.equalize(self.tensors_of_each_process())
        self.cursor.epoch += 1

    def _close_stage(self) -> None:
        if self.evaluate == "stage":
            with lightning_internals.validating(self.trainer):
                row = self._measure_row()
                self.history.after_stage.append({"task": self.cursor.task, "stage": self.cursor.stage, "row": row})
                self.trainer.callback_metrics.update(self.run_metrics.headline(row[: self.cursor.task + 1]))
        self.cursor.epoch = 0

    def _close_task(self) -> None:
        task, count = self.cursor.task, len(self.stream.sizes)
        is_due = self.plan.trains and self.evaluate != "never" and (self.evaluate != "end" or task + 1 == count)
        self.other_rows = {}
        with lightning_internals.validating(self.trainer) if is_due else nullcontext():
            self.history.add_rows(self._measure_row() if is_due else [None] * count, self.other_rows)
            if is_due:
                self.on_task_measured()
            self.log_values(self.task_values(task))
            self.cursor, self._mid_epoch = Cursor(task + 1), False  # A callback may save a checkpoint now.

    def _measure_row(self) -> Row:
        count = len(self.stream.sizes)
        with self.clock.paused():
            return History.padded(self.measure_tasks(min(count, self.cursor.task + 1 + self.measures_ahead)), count)

    @contextmanager
    def counting_flops(self, times: int = 1) -> Iterator[None]:
        with FlopCounter() as counter:
            yield
        self.history.add_flops(times * counter.total)

    def equalize(self, tensors: Iterable[Tensor]) -> None:
        """Gives every process the first one's values."""
        for tensor in tensors if self.trainer.world_size > 1 else ():
            torch.distributed.broadcast(tensor.detach(), src=0)

    def log_later(self, name: str, value: Tensor | float) -> None:
        """The latest value goes out with the next loss, since reading it now would wait for the device."""
        require(name not in ("loss", "epoch_loss", "lr"), f"train/{name} is the run's own: log under another name")
        is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
        require(is_number, f"log takes one number, and {name} is not one")
        self._to_log[f"train/{name}"] = value.detach().clone() if isinstance(value, Tensor) else value

    def log_now(self, name: str, value: Tensor | float) -> None:
        self.log_later(name, value)
        self.log_values(self._due_values())

    def _due_values(self) -> dict[str, float]:
        due, self._to_log = self._to_log, {}
        return {name: float(value) for name, value in due.items()}

    def log_values(self, values: dict[str, float], step: int | None = None) -> None:
        # Straight to the loggers: `self.log` is slow, and rounds to single precision.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=step or self.global_step)

    # Lightning's hooks, in the order of their calls.

    def setup(self, stage: str) -> None:
        stream = self.trainer.datamodule  # type: ignore[attr-defined]
        wanted = f"{type(self).__name__} needs datamodule={self.stream_class.__name__}(...)"
        require(isinstance(stream, self.stream_class), f"{wanted}, not {type(stream).__name__}")
        if stage == "fit" and self.learner.plans and hasattr(self, "stream"):
            is_same = stream.fingerprint == self.stream.fingerprint
            require(is_same, "this model has begun on other data: build a new one")
        self.stream = stream
        self.settings()  # Refuses arguments that were assigned after construction.
        if not (self.content and self.learner.plans):
            self.content = self.read_content() | stream.content()
        self.learner.expect(len(stream.sizes))
        # Scores and features may differ between devices by rounding, and plans and memories must not.
        self.learner.agree = lambda decision: self.trainer.strategy.broadcast(decision)
        guards.silence_stray_warnings()
        if stage == "fit":
            guards.check_trainer(self.trainer)
            guards.adapt_trainer(self.trainer)

    def configure_model(self) -> None:
        """Called once the model is built, and before a checkpoint's weights are loaded."""
        if self.replay.from_scratch and not self._initial_weights:
            restart(self, self._initial_weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.stage_optimizer.running:
            return self.stage_optimizer.optimizer
        # Lightning wants one before there is a plan. It never takes a step.
        return torch.optim.SGD(self.parameters())

    def on_fit_start(self) -> None:
        require(not self._mid_epoch, "these weights are from inside an epoch: resume from last.ckpt")
        self.trainer.should_stop = self.finished
        if self.trainer.is_global_zero and (summary := self.stream.summary_text()):
            print(summary, flush=True)
        for warning in self.stream.warnings():
            rank_zero_warn(warning)
        self.clock = TrainingClock(self.history)
        self._callers_rng = GlobalGenerators(self.device)
        self._stream_left = None

    def train_dataloader(self) -> Epoch:
        if self._stream_left is None:
            self._stream_left = self._train_stream()
            next(self._stream_left, None)
        while len(self.learner.plans) == self.cursor.task and not self.finished:
            next(self._stream_left)
        batches = [] if self.finished else self.epoch_batches()
        self.epoch = Epoch(batches[: int(self.trainer.fast_dev_run) or None], self.load_batches)  # type: ignore[attr-defined]
        return self.epoch

    def on_train_epoch_start(self) -> None:
        self._mid_epoch = True
        if self.epoch.batches and not self.stage_optimizer.running:
            steps = math.ceil(len(self.epoch) / self.trainer.accumulate_grad_batches)
            groups = self.parameter_groups(self.recipe)
            require(
                any(group["params"] for group in groups), "every weight is frozen, so there is nothing to train"
            )
            self.stage_optimizer.start(self.stage_kind, self.recipe, groups, self, steps, self.may_fuse())
            self.trainer.strategy.setup_optimizers(self.trainer)
        assert self._callers_rng is not None
        self._callers_rng.seed(derive_seed(self.seed, "dropout", *self.cursor.seed_position, self.global_rank))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.batch_loss(batch)
        self.epoch.note_loss(batch_idx, loss)
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        rate = self.stage_optimizer.optimizer.param_groups[0]["lr"]
        super().optimizer_step(*args, **kwargs)
        self.stage_optimizer.advance_schedule("step", self.epoch.losses[-1])
        trainer = self.trainer
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        step = trainer.global_step + 1  # Lightning counts this step once we return.
        if every and step % every == 0 and trainer.loggers:
            loss = self.epoch.losses[-1]
            if trainer.world_size > 1:
                loss = trainer.strategy.reduce(torch.tensor(float(loss), device=self.device))
            self.log_values({"train/loss": float(loss), "train/lr": float(rate), **self._due_values()}, step)

    def on_train_epoch_end(self) -> None:
        if len(self.epoch.losses) < len(self.epoch.batches):
            return  # Cut short by max_steps or max_time: a resume trains this epoch again.
        assert self._stream_left is not None
        next(self._stream_left, None)
        self._mid_epoch = False
        self.clock.tick()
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
        values = self.run_metrics.test_values({MATRIX: self.measure_tasks(count), **self.other_rows})
        self.log_dict({f"test/{key}": value for key, value in values.items()}, batch_size=1)

    # Where the run stands.

    @property
    def memory(self) -> Memory:
        return self.learner.memory

    @property
    def finished(self) -> bool:
        return self.cursor.task == len(self.stream.sizes)

    @property
    def plan(self) -> Plan:
        return self.learner.plans[self.cursor.task]

    @property
    def planned_stage(self) -> PlannedStage:
        return self.plan.all_stages[self.cursor.stage]

    @property
    def stages(self) -> list[list[int]]:
        return [*self.plan.stages, *self.plan.memory_stages]

    @property
    def stage(self) -> list[int]:
        return self.stages[self.cursor.stage]

    @property
    def stage_kind(self) -> str:
        return "review" if self.planned_stage.is_review else "learning"

    @property
    def recipe_name(self) -> str:
        is_first = "first_task" in self.recipes and not self.cursor.task and self.stage_kind == "learning"
        return "first_task" if is_first else self.stage_kind

    @property
    def recipe(self) -> Recipe:
        return self.recipes[self.recipe_name]

    @property
    def stage_epochs(self) -> int:
        return 1 if self.trainer.fast_dev_run else self.recipe.epochs  # type: ignore[attr-defined]

    def epoch_generator(self, purpose: str) -> torch.Generator:
        return generator(self.seed, purpose, *self.cursor.seed_position)

    def positions(self, task: int) -> Tensor:
        """The samples at hand in a task's training set: its memory, or all until it has entered the buffer."""
        return self.learner.positions(task, self.stream.sizes[task])

    def stage_positions(self) -> dict[int, Tensor]:
        return {task: self.positions(task) for task in self.planned_stage.tasks}

    def learned_tasks(self, count: int) -> list[int]:
        return self.learner.learned_tasks(count)

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    # Results.

    @property
    def measures_ahead(self) -> bool:
        """Whether a task can be measured before it is trained, for forward transfer."""
        return self.scenario == "domain"

    @property
    def readout_names(self) -> list[str]:
        """The ways of predicting that are measured side by side. The first gives the run's own matrix."""
        return ["Head"]

    @property
    def run_metrics(self) -> RunMetrics:
        return RunMetrics(self, self._matrix_of)

    @property
    def stored_metrics(self) -> list[Metric]:
        return stored_metrics(self.measure, self.scenario, bool(self.evaluate_every), self.asked_metrics)

    def summarize(self, matrix: Tensor) -> dict[str, Tensor]:
        """The metrics that follow from the run's own matrix."""
        return {m.key: m.of(matrix, vars(self.history)) for m in self.stored_metrics if m.matrix == MATRIX}

    def metrics(self, rows: list[Row] | None = None) -> dict[str, float | None]:
        """Of the run so far, or of the matrix `rows`. Undefined ones are None."""
        return self.run_metrics.of(self.matrices() if rows is None else {MATRIX: rows})

    def matrices(self, readout: str | None = None, tasks: int | None = None) -> dict[str, list[Row]]:
        return self.run_metrics.matrices(readout, tasks)

    def metrics_of(self, matrices: dict[str, list[Row]], readout: str | None = None) -> dict[str, float | None]:
        return self.run_metrics.of(matrices, readout)

    def prefix_of(self, readout: str | None) -> str:
        return self.run_metrics.prefix_of(readout)

    def task_values(self, task: int) -> dict[str, float]:
        return self.run_metrics.task_values(task)

    def notes(self) -> list[str]:
        """What a reader of the results should be told."""
        unknown = [name for name, digest in self.content.items() if digest == UNKNOWN]
        notes = [*self.stream.warnings(), *(f"{name} cannot be compared between runs." for name in unknown)]
        return notes + [note for kind, recipe in self.recipes.items() for note in recipe.notes(f"model.{kind}")]

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def memory_bytes(self) -> int:
        return sum(self.memory.sizes) * self.stream.sample_bytes

    # Settings and checkpoints.

    def assemble(self) -> None:
        """Builds what follows from the settings, which may be set until training starts."""
        self.recipes = {"learning": self.learning, "review": self.review}
        if self.first_task is not None:
            require(
                self.replay.learns_in_turn,
                f"{type(self.replay).__name__} has no first task: unset model.first_task",
            )
            self.recipes["first_task"] = self.first_task
        for kind, recipe in self.recipes.items():
            recipe.check(f"model.{kind}")
        self.learner = Learner(self.replay, self.buffer, self.seed)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    def settings(self) -> dict[str, Any]:
        """All that decides the run's outcome, as plain data."""
        trainer = {flag: getattr(self.trainer, flag) for flag in names(RECORDED)}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        return describe({"model": self, "data": self.stream, "trainer": trainer})

    def read_content(self) -> dict[str, str]:
        """Digests of the code, objects and files that the settings name."""
        return content_of(type(self), "model") | content_of(self.arguments(), "model")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        lightning_internals.close_epoch(checkpoint)
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = []  # Lightning would load them into the stand-in optimizer.
        checkpoint[checkpoints.KEY] = {
            "format": checkpoints.FORMAT,
            "settings": self.settings(),
            "content": self.content,
            "buffer": describe(self.memory.buffer),
            "fingerprint": self.stream.fingerprint,
            "mid_epoch": self._mid_epoch,
            "cursor": asdict(self.cursor),
            "history": json.dumps(vars(self.history)),  # torch.save is slow on many small values.
            "memory": self.memory.state_dict(),
            "initial_weights": self._initial_weights,
            "optimizer": self.stage_optimizer.state_dict() if "optimizer_states" in checkpoint else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        purpose = self.trainer.state.fn if lightning_internals.has_trainer(self) else None
        if purpose and self.trainer.ckpt_path:
            checkpoints.attach_sidecar(checkpoint, self.trainer.ckpt_path)
        saved = checkpoint[checkpoints.KEY] = checkpoints.upgrade(checkpoint)
        self.cursor = Cursor(**saved["cursor"])
        self.history = History(
            **{"revision": 0, "test_sizes": self.history.test_sizes} | json.loads(saved["history"])
        )
        self.learner.plans = [Plan.from_record(record) for record in self.history.plans]
        self._initial_weights = saved["initial_weights"] or self._initial_weights
        self.memory.load_state_dict(saved["memory"])
        self._mid_epoch = saved["mid_epoch"]
        if saved["optimizer"] is not None:
            self.stage_optimizer.load_state_dict(saved["optimizer"])
        if purpose == "fit":
            self._go_on_from(saved, bool(checkpoint.get(checkpoints.FORK_POINT)))
        elif purpose == "test":
            comparison.check_for_inference(saved, self.settings())
            comparison.check_data(saved, self.settings(), self.stream.fingerprint)

    def _go_on_from(self, saved: dict[str, Any], is_fork: bool) -> None:
        settings = self.settings()
        changed = comparison.check_for_training(saved, settings, self.content, is_fork, self.accept_changed_code)
        comparison.check_data(saved, settings, self.stream.fingerprint)
        if any(name.startswith("model.replay") for name in changed):
            comparison.check_fork(saved, self.learner)
        require(
            not (is_fork and changed and self.finished),
            f"this checkpoint is from after the last task, so changing {', '.join(changed)} would train nothing: "
            "fork from an earlier one",
        )
        if changed:
            self.history.forks.append({"at_task": self.cursor.task, "changed": list(changed)})
            self.history.before_forks.append({"model": saved["settings"]["model"], "content": saved["content"]})
        gone = {name: old for name, old in saved["content"].items() if not name.startswith(tuple(changed))}
        self.content = gone | self.content

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", **overrides: Any
    ) -> Self:
        """The module as it was saved, with no need for its data. `overrides` replace its arguments."""
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        saved = checkpoint[checkpoints.KEY]["settings"]["model"]["init_args"]
        arguments = {name: rebuild(value, name) for name, value in saved.items() if name not in overrides}
        return cls(**arguments, **overrides).restore(checkpoint).to(map_location)

    def restore(self, checkpoint: dict[str, Any]) -> Self:
        """Load a checkpoint for inference, outside a trainer."""
        self.on_load_checkpoint(checkpoint)
        try:
            self.load_state_dict(checkpoint["state_dict"], assign=True)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise UsageError(f"the checkpoint's weights do not fit this model: {first}") from error
        return self.eval()
