"""The callback that writes a run's checkpoints and results."""

import itertools
from contextlib import suppress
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
    """A callback that saves a run in a folder, so that it can be resumed, extended and reported on.

    It writes `results.json` after each task, and `last.ckpt` at the end of an epoch whenever a checkpoint is due.
    It refuses a folder in which it would overwrite another run.

    Args:
        path: The folder. By default it is the folder of the `last.ckpt` that is being resumed, or else a new folder
            below the trainer's `default_root_dir`.
        keep_task_checkpoints: Also write `task-N.ckpt` after each task. Other runs can fork from these.
        save_checkpoints: If false, only the results are written.
        config: Text to save as `config.yaml`, and in each checkpoint. The command line passes its config here.
        keep_samples: Write the buffer's samples to `memory.pt` when the run ends, so that it can be extended
            without its training data.
        checkpoint_seconds: How long to train between checkpoints, where 0 saves after every epoch. By default it is
            40 times as long as the last save took, and at most 10 minutes.

    Example:
        ```python
        from lightning import Trainer

        from cl_replay.data import TaskStream
        from cl_replay.models import MLP
        from cl_replay.replay import Recipe
        from cl_replay.training import Classifier, RunFolder

        model = Classifier(backbone=MLP(), learning=Recipe(epochs=2), seed=0)
        trainer = Trainer(max_epochs=-1, devices=1, callbacks=[RunFolder("runs/saved")])
        trainer.fit(model, datamodule=TaskStream("digits"))
        model = Classifier.load_from_checkpoint("runs/saved/last.ckpt")
        ```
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
        require(save_checkpoints or not keep_task_checkpoints, "keep_task_checkpoints needs checkpointing on")
        self.path = None if path is None else Path(path).expanduser()
        self.keep_task_checkpoints = keep_task_checkpoints
        self.save_checkpoints = save_checkpoints
        self.config = config
        self.keep_samples = keep_samples
        self.is_open = False
        self._pace = Pace(checkpoint_seconds)
        self._signals = HeldSignals(self._pace)
        self._lock: FileLock | None = None
        self._is_fork_point = False
        self._monitors: list[Any] = []

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        # The folder is opened only after the settings and checkpoint are accepted, so a refused run leaves nothing.
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self.path = trainer.strategy.broadcast(self._open(trainer, pl_module) if trainer.is_global_zero else None)
        self.is_open = True
        self._monitors = [each for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)]
        if pl_module.finished and not self.file(LAST).exists():
            self._save_last(trainer, pl_module)
        self._write_results(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved = replace(pl_module.cursor)
        if self.is_open and self.save_checkpoints:
            self._save_last(trainer, pl_module)  # So that a run can resume even if its first epoch never ends.
            self._signals.listen()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        cursor = pl_module.cursor
        if not self.is_open or cursor == self._saved:
            return
        self._saved = replace(cursor)
        task_ended = cursor.stage == cursor.epoch == 0
        # The task's checkpoint comes first, because a run that resumes from `last.ckpt` would not write it again.
        if task_ended and self.keep_task_checkpoints:
            self._save(trainer, f"task-{cursor.task - 1}.ckpt")
        # A limit may end the next epoch halfway, where nothing can be saved.
        has_limit = trainer.max_steps != -1 or any(isinstance(each, Timer) for each in trainer.callbacks)  # type: ignore[attr-defined]
        reasons = (
            self._pace.end_epoch(),
            has_limit,
            trainer.should_stop,
            trainer.received_sigterm,
            self._signals.held,
        )
        if trainer.strategy.reduce_boolean_decision(any(reasons), all=False):
            self._save_last(trainer, pl_module)
        if task_ended:
            self._write_results(trainer, pl_module)
        self._signals.pass_on()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        run_state.label(checkpoint, self.config, self._is_fork_point)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._signals.close()
        if self._lock:
            self._lock.release()

    on_exception = teardown

    @property
    def best_model_path(self) -> str:
        """The checkpoint that `ckpt_path="best"` loads. It is `last.ckpt`, unless a callback monitors a metric."""
        return self._monitors[0].best_model_path if self._monitors else str(self.file(LAST)) if self.is_open else ""

    def file(self, name: str) -> Path:
        """Returns the path of a file in the run's folder, which is known once `fit` has started.

        Args:
            name: The file's name, such as `results.json`.
        """
        assert self.path is not None, "the folder is chosen when fit starts"
        return self.path / name

    def _open(self, trainer: Trainer, module: Any) -> Path:
        resumed = Path(trainer.ckpt_path).expanduser() if trainer.ckpt_path else None
        if self.path:
            path = self.path
        elif resumed and resumed.name == LAST:
            path = resumed.parent
        else:
            name = f"{datetime.now():%Y%m%d-%H%M%S}-{type(module.replay).__name__.lower()}"
            path = _new_folder(Path(trainer.default_root_dir), name)
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"another process is training in {path}") from None
        if (last := path / LAST).exists():
            require(
                resumed and resumed.samefile(last),
                f"{path} already holds a run: carry it on with ckpt_path {last}, or choose another folder",
            )
        else:
            self._require_nothing_to_lose(path)
        if self.config is not None:
            write_text(path / "config.yaml", self.config)
        return path

    def _require_nothing_to_lose(self, path: Path) -> None:
        """Refuses a folder with no `last.ckpt` if it holds more than the leftovers of an unfinished run."""
        files = list(path.glob("task-*.ckpt"))
        if results_in(path).get("complete") is not False:
            files = [path / RESULTS, *files, path / "metrics.csv"]
            config = path / "config.yaml"
            if self.config is not None and config.exists() and config.read_bytes() != self.config.encode():
                files.append(config)
        for file in files:
            require(
                not file.exists(), f"{path} already holds {file.name}, which would be lost: choose another folder"
            )
        (path / "metrics.csv").unlink(missing_ok=True)

    def _save_last(self, trainer: Trainer, module: Any) -> None:
        if not self.save_checkpoints:
            return
        stream = module.stream
        if module.finished and trainer.is_global_zero and self.keep_samples and isinstance(stream, TaskStream):
            stored_memory.StoredMemory.of(stream, module.memory.kept).write(self.file(stored_memory.FILE))
        with self._pace.writing():
            self._save(trainer, LAST)

    def _save(self, trainer: Trainer, name: str) -> None:
        for logger in trainer.loggers:
            logger.save()  # A resume will not log these rows again.
        self._is_fork_point = name != LAST
        trainer.save_checkpoint(self.file(name), weights_only=False)
        self._is_fork_point = False

    def _write_results(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            write_json(self.file(RESULTS), collect_results(module))


def _new_folder(root: Path, name: str) -> Path:
    path = root / name
    for attempt in itertools.count(2):
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
        path = root / f"{name}-{attempt}"
    return path
