"""What a run knows between two epochs, and how that goes into a checkpoint."""

import json
import math
from abc import ABC
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from cl_replay.content import UNKNOWN, content_of
from cl_replay.data.stream import Stream
from cl_replay.errors import UsageError, require
from cl_replay.files import JsonText
from cl_replay.metric_table import MATRIX, Metric, stored_metrics
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.learner import Learner
from cl_replay.replay.plan import Plan, PlannedStage, Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.seeding import resolve_seed
from cl_replay.settings import Configurable, describe, rebuild
from cl_replay.training import checkpoints, comparison, lightning_internals
from cl_replay.training.history import Cursor, History, MatrixMaker, Row
from cl_replay.training.optimization import StageOptimizer

Evaluate = Literal["task", "stage", "end", "never"]


class RunState(lightning_internals.QuickModule, Configurable, ABC):
    """The settings, the cursor, the learner and the history. `ContinualModule` moves them on."""

    stream: Any
    stream_class: ClassVar[type[Stream]]
    measure: ClassVar[str]
    """What the matrix holds: `accuracy` or `error`."""
    scenario: str | None = None
    needs_float64 = False
    choices: ClassVar[tuple[str, ...]] = ("replay", "buffer", "seed", "learning", "review")
    """The attributes that `assemble` reads. They may be set until training starts."""
    evaluate_every: int | None = None
    accept_changed_code = False
    """Whether to go on from a checkpoint although a method's code or attributes have changed since."""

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
        self.learning, self.review = learning, review
        self.evaluate = evaluate
        self.seed = resolve_seed(seed)
        self.replay, self.buffer = replay, buffer
        self.assemble()
        self.content: dict[str, str] = {}
        self.cursor = Cursor()
        self.history = History()
        self.epoch_loss: float | None = None
        self._stage_optimizer = StageOptimizer()
        self._initial_weights: dict[str, Tensor] = {}
        self._batches_done = 0
        self._mid_epoch = False
        self._history_text = JsonText()
        self._matrix_of = MatrixMaker()

    def assemble(self) -> None:
        self.recipes = {"learning": self.learning, "review": self.review}
        for kind, recipe in self.recipes.items():
            recipe.check(f"model.{kind}")
        self.learner = Learner(self.replay, self.buffer, self.seed)
        self._assembled = {name: getattr(self, name) for name in self.choices}

    def adopt_changed_choices(self) -> None:
        changed = [name for name, value in self._assembled.items() if getattr(self, name) is not value]
        if changed:
            require(
                not self.learner.plans, f"model.{changed[0]} was set after training began: fork the run instead"
            )
            self.assemble()

    def read_content(self) -> dict[str, str]:
        """Digests of the code, objects and files that the settings name."""
        return content_of(type(self), "model") | content_of(self.arguments(), "model")

    @property
    def memory(self) -> Memory:
        return self.learner.memory

    @property
    def measures_ahead(self) -> bool:
        """Whether a task can be measured before it is trained, for forward transfer."""
        return self.scenario == "domain"

    @property
    def readout_names(self) -> list[str]:
        """The ways of predicting that are measured side by side. The first gives the run's own matrix."""
        return ["Head"]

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
    def recipe(self) -> Recipe:
        return self.recipes[self.stage_kind]

    @property
    def stage_epochs(self) -> int:
        return 1 if self.trainer.fast_dev_run else self.recipe.epochs  # type: ignore[attr-defined]

    def positions(self, task: int) -> Tensor:
        """The samples at hand in a task's training set: its memory, or all until it has entered the buffer."""
        return self.learner.positions(task, self.stream.sizes[task])

    def stage_positions(self) -> dict[int, Tensor]:
        return {task: self.positions(task) for task in self.planned_stage.tasks}

    @property
    def stored_metrics(self) -> list[Metric]:
        return stored_metrics(self.measure, self.scenario, anytime=bool(self.evaluate_every))

    def summarize(self, matrix: Tensor) -> dict[str, Tensor]:
        """The metrics that follow from the run's own matrix."""
        return {m.key: m.of(matrix, vars(self.history)) for m in self.stored_metrics if m.matrix == MATRIX}

    def metrics(self, rows: list[Row] | None = None) -> dict[str, float | None]:
        """Of the run so far, or of the matrix `rows`. Undefined ones are None."""
        return self.metrics_of(self.matrices() if rows is None else {MATRIX: rows})

    def matrices(self, readout: str | None = None, tasks: int | None = None) -> dict[str, list[Row]]:
        """Those of a readout, by default the first, up to a number of tasks."""
        own, prefix = self.history.matrix[:tasks], self.prefix_of(readout)
        found = {}
        for name in dict.fromkeys(metric.matrix for metric in self.stored_metrics):
            rows = own if prefix + name == MATRIX else self.history.other_matrices.get(prefix + name, [])[:tasks]
            unmeasured: list[Row] = [[None] * len(row) for row in own[len(rows) :]]
            found[name] = rows + unmeasured
        return found

    def metrics_of(self, matrices: dict[str, list[Row]], readout: str | None = None) -> dict[str, float | None]:
        values = self.summarize(self._matrix_of(matrices[MATRIX]))
        for metric in self.stored_metrics:
            if metric.matrix != MATRIX:
                values[metric.key] = metric.of(self._matrix_of(matrices.get(metric.matrix, [])), vars(self.history))
            elif metric.also_takes in ("untrained", "during") and self.prefix_of(readout):
                values[metric.key] = torch.tensor(math.nan)  # These are measured for the first readout alone.
        keys = dict.fromkeys([*(metric.key for metric in self.stored_metrics), *values])
        return {key: None if values[key].isnan() else float(values[key]) for key in keys if key in values}

    def prefix_of(self, readout: str | None) -> str:
        return "" if readout is None or readout == self.readout_names[0] else f"{readout}/"

    def task_values(self, task: int) -> dict[str, float]:
        """What loggers get after `task`."""
        values: dict[str, float | None] = {"task": task}
        for readout in self.readout_names:
            matrices = self.matrices(readout, task + 1)
            own = self.metrics_of(matrices, readout) | self._by_task(matrices[MATRIX][-1])
            values |= {self.prefix_of(readout) + name: value for name, value in own.items()}
        return {name: value for name, value in values.items() if value is not None}

    def notes(self) -> list[str]:
        """What a reader of the results should be told."""
        unknown = [name for name, digest in self.content.items() if digest == UNKNOWN]
        notes = [*self.stream.warnings(), *(f"{name} cannot be compared between runs." for name in unknown)]
        for kind, recipe in self.recipes.items():
            notes += recipe.notes(f"model.{kind}")
        return notes

    def memory_bytes(self) -> int:
        return sum(self.memory.sizes) * self.stream.sample_bytes

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    def settings(self) -> dict[str, Any]:
        """All that decides the run's outcome, as plain data."""
        flags = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
        trainer = {flag: getattr(self.trainer, flag) for flag in flags}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        return describe({"model": self, "data": self.stream, "trainer": trainer})

    def fixed_parameters(self) -> list[str]:
        return [name for name, parameter in self.named_parameters() if not parameter.requires_grad]

    def _by_task(self, row: Row | list[float]) -> dict[str, float | None]:
        return {f"{self.measure}/task_{task}": value for task, value in enumerate(row)}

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
            "fixed_parameters": self.fixed_parameters(),
            "cursor": asdict(self.cursor),
            "history": self._history_text.of(vars(self.history)),  # torch.save is slow on many small values.
            "memory": self.memory.state_dict(),
            "initial_weights": self._initial_weights,
            "optimizer": self._stage_optimizer.state_dict() if "optimizer_states" in checkpoint else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        in_trainer = lightning_internals.has_trainer(self)
        if in_trainer and self.trainer.ckpt_path:
            checkpoints.attach_sidecar(checkpoint, self.trainer.ckpt_path)
        saved = checkpoint[checkpoints.KEY] = checkpoints.upgrade(checkpoint)
        self.cursor = Cursor(**saved["cursor"])
        self.history = History(
            **{"revision": 0, "test_sizes": self.history.test_sizes, **json.loads(saved["history"])}
        )
        self.learner.plans = [Plan.from_record(record) for record in self.history.plans]
        self._initial_weights = saved["initial_weights"] or self._initial_weights
        self.memory.load_state_dict(saved["memory"])
        self._mid_epoch = saved["mid_epoch"]
        if saved["optimizer"] is not None:
            self._stage_optimizer.load_state_dict(saved["optimizer"])
        if in_trainer and self.trainer.state.fn == "fit":
            self._go_on_from(saved, bool(checkpoint.get(checkpoints.FORK_POINT)))
        elif in_trainer and self.trainer.state.fn != "predict":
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
