"""The files of one run."""

import itertools
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer

from cl_replay.checkpoints import run_state, stored_memory
from cl_replay.common.files import write_json, write_text
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError, require
from cl_replay.results.file import RESULTS, results_in
from cl_replay.training.results import collect_results
from cl_replay.training.trainer.pacing import Pace
from cl_replay.training.trainer.signals import HeldSignals

LAST = "last.ckpt"


class RunFolder(Checkpoint):
    """Writes `last.ckpt` at the end of an epoch when one is due, and `results.json` after each task.

    Args:
        path: The folder. By default that of the `last.ckpt` being resumed, or a new one below the trainer's
            `default_root_dir`.
        keep_task_checkpoints: Also keep `task-N.ckpt` after each task, from which other runs can fork.
        save_checkpoints: Whether to write any checkpoint.
        config: The text of `config.yaml`, which the checkpoints then hold too.
        keep_samples: Write the buffer's samples to `memory.pt` at the end, so that the run can be extended without
            its training data.
        checkpoint_seconds: The work after which a checkpoint is due; 0 for every epoch. By default 40 times as long
            as writing one takes, up to 10 minutes.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        keep_task_checkpoints: bool = False,
        save_checkpoints: bool = True,
        config: str | None = None,
        keep_samples: bool = True,
        checkpoint_seconds: float | None = None,
    ) -> None:
        require((checkpoint_seconds or 0) >= 0, f"checkpoint_seconds must be 0 or more, not {checkpoint_seconds}")
        require(save_checkpoints or checkpoint_seconds is None, "checkpoint_seconds needs checkpointing on")
        self._pace = Pace(checkpoint_seconds)
        self._signals: HeldSignals | None = None
        require(save_checkpoints or not keep_task_checkpoints, "keep_task_checkpoints needs checkpointing on")
        self.path = None if path is None else Path(path).expanduser()
        self.keep_task_checkpoints = keep_task_checkpoints
        self.save_checkpoints = save_checkpoints
        self.config = config
        self.keep_samples = keep_samples
        self.is_open = False
        self._lock: FileLock | None = None
        self._saving: str | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Not in `setup`: by now the settings and checkpoint are accepted, so a refused run leaves nothing.
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self.path = trainer.strategy.broadcast(self._open(trainer, pl_module) if trainer.is_global_zero else None)
        self.is_open = True
        if self.config is not None and trainer.is_global_zero:
            write_text(self.file("config.yaml"), self.config)
        if pl_module.finished and not self.file(LAST).exists():
            self._save(trainer, LAST)
        self._write_results(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved = replace(pl_module.cursor)
        if self.is_open:
            self._save(trainer, LAST)  # So that a run can resume even if its first epoch never ends.
            self._signals = HeldSignals(self._pace) if self.save_checkpoints else None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        cursor = pl_module.cursor
        if not self.is_open or cursor == self._saved:
            return
        self._saved = replace(cursor)
        task_ended = cursor.stage == cursor.epoch == 0
        # A resume rewrites the results but not an earlier checkpoint, hence this order.
        if task_ended and self.keep_task_checkpoints:
            self._save(trainer, f"task-{cursor.task - 1}.ckpt")
        # A limit may end the next epoch halfway, where nothing can be saved.
        has_limit = trainer.max_steps != -1 or any(isinstance(each, Timer) for each in trainer.callbacks)  # type: ignore[attr-defined]
        stops = trainer.should_stop or trainer.received_sigterm or (self._signals and self._signals.held)
        if trainer.strategy.reduce_boolean_decision(bool(self._pace.end_epoch() or has_limit or stops), all=False):
            self._save(trainer, LAST)
        if task_ended:
            self._write_results(trainer, pl_module)
        if self._signals and not self._pace.has_unsaved_work:
            self._signals.pass_on()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        run_state.label(checkpoint, self.config, is_fork_point=self._saving not in (None, LAST))

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        if self._signals is not None:
            self._signals.close()
        if self._lock is not None:
            self._lock.release()

    def on_exception(self, *args: Any) -> None:
        self.teardown()

    def file(self, name: str) -> Path:
        assert self.path is not None, "the folder is chosen when fit starts"
        return self.path / name

    def _open(self, trainer: Trainer, module: Any) -> Path:
        resumed = Path(trainer.ckpt_path).expanduser() if trainer.ckpt_path else None
        path = self.path
        if path is None and resumed is not None and resumed.name == LAST:
            path = resumed.parent
        if path is None:
            name = f"{datetime.now():%Y%m%d-%H%M%S}-{type(module.replay).__name__.lower()}"
            path = _new_folder(Path(trainer.default_root_dir), name)
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"another process is training in {path}") from None
        last = path / LAST
        require(
            not last.exists() or (resumed is not None and resumed.samefile(last)),
            f"{path} already holds a run: carry it on with ckpt_path {last}, or choose another folder",
        )
        if not last.exists():
            self._require_nothing_to_lose(path)
        return path

    def _require_nothing_to_lose(self, path: Path) -> None:
        """With no checkpoint to go on from, only what an unfinished start has left may be written over."""
        is_unfinished = results_in(path).get("complete") is False
        names = ["task-*.ckpt"] if is_unfinished else [RESULTS, "task-*.ckpt", "metrics.csv", "config.yaml"]
        for file in (file for name in names for file in path.glob(name)):
            is_config = file.name == "config.yaml"
            is_kept = is_config and (self.config is None or file.read_bytes() == self.config.encode())
            require(is_kept, f"{path} already holds {file.name}, which would be lost: choose another folder")
        (path / "metrics.csv").unlink(missing_ok=True)

    def _save(self, trainer: Trainer, name: str) -> None:
        if not self.save_checkpoints:
            return
        for logger in trainer.loggers:
            logger.save()  # A resume will not log these rows again.
        module: Any = trainer.lightning_module
        is_final = name == LAST and module.finished and trainer.is_global_zero
        if is_final and self.keep_samples and isinstance(module.stream, TaskStream):
            stored_memory.StoredMemory.of(module.stream, module.memory.kept).write(self.file(stored_memory.FILE))
        self._saving = name
        with self._pace.writing() if name == LAST else nullcontext():
            trainer.save_checkpoint(self.file(name), weights_only=False)
        self._saving = None

    def _write_results(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            write_json(self.file(RESULTS), collect_results(module))


def _new_folder(root: Path, name: str) -> Path:
    for attempt in itertools.count(1):
        path = root / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
