"""What a run knows between two epochs, and how that goes into a checkpoint."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from cl_replay.data.stream import Stream
from cl_replay.errors import require, require_choice
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.plan import Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.strategies import Joint
from cl_replay.seeding import resolve_seed
from cl_replay.settings import Configurable, describe, rebuild
from cl_replay.training import checkpoints
from cl_replay.training.history import Cursor, History, Row
from cl_replay.training.optimization import StageOptimizer

Evaluate = Literal["task", "stage", "never"]


class RunState(Configurable, LightningModule, ABC):
    """The settings, the cursor, the memory and the history. `ContinualModule` moves them on."""

    stream: Any
    stream_class: ClassVar[type[Stream]]
    measure: ClassVar[str]
    """What the matrix holds: `accuracy` or `error`."""
    measures_ahead = False
    """Whether a task can be measured before it is trained, for forward transfer."""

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
        require(isinstance(replay, Strategy), f"model.replay must be a Strategy object, not {replay!r}")
        require_choice("model.evaluate", evaluate, ["task", "stage", "never"])
        self.replay = replay
        if isinstance(replay, Joint):
            learning = replace(learning, mixing="union")  # No task is newer than another.
        self.recipes = {"learning": learning, "review": review}
        for kind, recipe in self.recipes.items():
            recipe.check(f"model.{kind}")
        self.evaluate = evaluate
        self.seed = resolve_seed(seed)
        self.memory = Memory(replay.buffer_for(buffer), self.seed)
        self.cursor = Cursor()
        self.history = History()
        self.epoch_loss: float | None = None
        self._stage_optimizer = StageOptimizer()
        self._batches_done = 0
        self._mid_epoch = False

    @abstractmethod
    def summarize(self, matrix: Tensor) -> dict[str, Tensor]:
        """The headline metrics of a matrix. The first must depend on the last row alone."""

    @property
    def finished(self) -> bool:
        return self.cursor.task == len(self.stream.sizes)

    @property
    def stages(self) -> list[list[int]]:
        return self.history.plans[self.cursor.task]["stages"]

    @property
    def stage(self) -> list[int]:
        return self.stages[self.cursor.stage]

    @property
    def stage_kind(self) -> str:
        return "learning" if self.cursor.task in self.stage else "review"

    @property
    def recipe(self) -> Recipe:
        return self.recipes[self.stage_kind]

    @property
    def stage_epochs(self) -> int:
        return 1 if self.trainer.fast_dev_run else self.recipe.epochs  # type: ignore[attr-defined]

    def positions(self, task: int) -> Tensor:
        """The samples at hand in a task's training set: all of the new task's, or an old one's memory."""
        return torch.arange(self.stream.sizes[task]) if task == self.cursor.task else self.memory.kept[task]

    def stage_positions(self) -> dict[int, Tensor]:
        """The new task first, then by age, so the order in which a stage names its tasks does not matter."""
        return {task: self.positions(task) for task in sorted(self.stage, key=lambda t: (t != self.cursor.task, t))}

    def metrics(self, rows: list[Row] | None = None) -> dict[str, float | None]:
        rows = (self.history.matrix if rows is None else rows) or [[None]]
        matrix = torch.tensor([[math.nan if x is None else x for x in row] for row in rows], dtype=torch.float64)
        return {name: None if x.isnan() else float(x) for name, x in self.summarize(matrix).items()}

    def task_values(self, task: int) -> dict[str, float]:
        """What loggers get after `task`."""
        rows = self.history.matrix[: task + 1]
        values = {"task": task, **self.metrics(rows), **self._by_task(rows[-1])}
        return {name: value for name, value in values.items() if value is not None}

    def notes(self) -> list[str]:
        """What a reader of the results should be told."""
        return []

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    def settings(self) -> dict[str, Any]:
        """All that decides the run's outcome, as plain data."""
        flags = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
        trainer = {flag: getattr(self.trainer, flag) for flag in flags}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        return describe({"model": self, "data": self.stream, "trainer": trainer})

    def _by_task(self, row: Row | list[float]) -> dict[str, float | None]:
        return {f"{self.measure}/task_{task}": value for task, value in enumerate(row)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.close_epoch(checkpoint)
        checkpoint.get("callbacks", {}).pop("Timer", None)  # max_time starts anew on a resume.
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = []  # Lightning would load them into the stand-in optimizer.
        checkpoint[checkpoints.KEY] = {
            "format": checkpoints.FORMAT,
            "settings": self.settings(),
            "fingerprint": self.stream.fingerprint,
            "mid_epoch": self._mid_epoch,
            "cursor": asdict(self.cursor),
            "history": json.dumps(vars(self.history)),  # torch.save is slow on many small values.
            "memory": self.memory.state_dict(),
            "optimizer": self._stage_optimizer.state_dict() if "optimizer_states" in checkpoint else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[checkpoints.KEY]
        self.cursor = Cursor(**saved["cursor"])
        self.history = History(**json.loads(saved["history"]))
        self.memory.load_state_dict(saved["memory"])
        self._mid_epoch = saved["mid_epoch"]
        if saved["optimizer"] is not None:
            self._stage_optimizer.load_state_dict(saved["optimizer"])
        if self._trainer is not None and self.trainer.state.fn != "predict":
            only = "" if self.trainer.state.fn == "fit" else "data"
            changed = checkpoints.compare_run(checkpoint, self.settings(), self.stream.fingerprint, only)
            if changed:
                self.history.forks.append({"at_task": self.cursor.task, "changed": changed})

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
        self.load_state_dict(checkpoint["state_dict"], assign=True)
        return self.eval()
