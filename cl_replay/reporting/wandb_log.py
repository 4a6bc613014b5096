"""Logs a run to Weights & Biases. No failure of W&B may stop the training."""

import json
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger

from cl_replay.common.files import write_json, write_text
from cl_replay.replay.plan import format_plan
from cl_replay.training.callbacks.run_folder import RunFolder
from cl_replay.training.results import collect_results

PROJECT = "cl-replay"
STEP = "trainer/global_step"
START_SECONDS = 30
FINISH_SECONDS = 120
TEARDOWN_SECONDS = 10
ARTIFACT_FILES = ("results.json", "config.yaml", "last.ckpt")
LOGS = "wandb/*run-2*"
"""Matches W&B's log folders, within the run's folder."""
LABEL_LETTERS = {"job_type": 64, "group": 128}
"""The longest labels that W&B's server accepts."""


@dataclass(eq=False)
class WandbLog(Logger, Checkpoint):
    """Sends a run's config, metrics and results to W&B.

    Give it to the trainer both as a logger and as a callback, after `folder`. It derives from `Checkpoint` only
    because Lightning calls those callbacks last, when the run's folder is open.
    """

    folder: RunFolder
    config: dict[str, Any]
    options: dict[str, Any]
    """Arguments for `wandb.init`."""
    artifact: bool = False
    run: Any = None
    is_logging: bool = False
    """True from the start of a fit until its end, or until W&B's first error."""

    name = "wandb"
    version = ""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The whole config is sent at the start."""

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self.is_logging:
            with self._guarded():
                self.run.log(dict(metrics) if step is None else {**metrics, STEP: step})

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and self.folder.is_open:
            self.is_logging = True
            with self._guarded():
                self._start(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.is_logging:
            with self._guarded():
                self._log_results(pl_module)
        self._close(0)

    def on_exception(self, *args: Any) -> None:
        self._close(1)

    def _start(self, module: Any) -> None:
        self.run = self._connect()
        # We define our own axes, because W&B's step restarts from 0 when an offline run resumes.
        axes = {
            STEP: ["train/*", "anytime/*", f"{module.evaluated_split}/*"],
            "task": [*module.metrics(), *(f"{name}/*" for name in (module.measure, *module.readout_names[1:]))],
        }
        for axis, names in axes.items():
            self.run.define_metric(axis)
            for name in names:
                self.run.define_metric(name, step_metric=axis)
        # Send the finished tasks' metrics again. A killed run may have lost them, and a fork never sent them.
        for task in range(len(module.history.matrix)):
            self.log_metrics(module.run_metrics.after_task(task))

    def _log_results(self, module: Any) -> None:
        import wandb

        results, metrics = collect_results(module), module.run_metrics
        summary = {name: x for name, x in results.items() if not isinstance(x, list | dict)}
        summary |= {prefix + key: x for prefix in metrics.prefixes for key, x in metrics.of(prefix).items()}
        self.run.summary.update(summary)
        columns: list[Any] = ["after task", *(f"task {task}" for task in range(len(module.stream.sizes)))]
        plans = [[p["task"], format_plan(p), p["reason"], str(p["scores"] or "")] for p in results["plans"]]
        tables = {
            "matrix": wandb.Table(columns, [[task, *row] for task, row in enumerate(results["matrix"])]),
            "plans": wandb.Table(["task", "plan", "reason", "scores"], plans),
        }
        if classes := results["per_class"]:
            tables["per_class"] = wandb.Table(list(classes[0]), [list(each.values()) for each in classes])
        self.run.log(tables)
        if self.artifact and module.finished:
            artifact = wandb.Artifact(re.sub(r"[^\w.-]", "-", f"run-{self.run.id}"), "model", metadata=summary)
            for path in filter(Path.exists, map(self.folder.file, ARTIFACT_FILES)):
                artifact.add_file(str(path))
            self.run.log_artifact(artifact)

    def _close(self, exit_code: int) -> None:
        if self.run is not None:
            with self._guarded():
                try:
                    self.run.finish(exit_code)
                except TimeoutError:
                    _say(f"W&B has not finished uploading. To send the rest: wandb sync {self.folder.path}/{LOGS}")
                    _end_service()
        self.run, self.is_logging = None, False

    def _connect(self) -> Any:
        import wandb

        settings = {"init_timeout": START_SECONDS, "finish_timeout": FINISH_SECONDS, "finish_timeout_raises": True}
        assert self.folder.path is not None  # The folder is open.
        # W&B's service would read a relative path from the folder in which it was started.
        options = {**self.options, **self._identity(), "dir": self.folder.path.absolute(), "config": self.config}
        options["settings"] = {**settings, "console": "off", "silent": True, **options.get("settings", {})}
        for label, letters in LABEL_LETTERS.items():
            if options.get(label):
                options[label] = str(options[label])[:letters]
        resume = options.pop("resume", "allow")
        mode = options.pop("mode", wandb.setup().settings.mode)
        if mode == "disabled":
            return wandb.init(**options, mode=mode)
        reason = "W&B is offline"
        if mode not in ("offline", "dryrun"):
            reason = "W&B has no login"
            if has_login():
                try:
                    run = wandb.init(**options, resume=resume)
                except Exception as error:
                    reason = f"W&B cannot be reached ({error})"
                    _end_service()
                else:
                    _say(f"W&B: {run.url}")
                    return run
        _say(f"{reason}. To upload this run later: wandb sync {self.folder.path}/{LOGS}")
        return wandb.init(**options, mode="offline")

    def _identity(self) -> dict[str, Any]:
        """Returns the W&B run's id, entity, project and name.

        They are stored in the run's folder when it first starts, so that a resume continues the same W&B run.
        """
        import wandb

        environment = wandb.setup().settings
        id_file, place_file = map(self.folder.file, ("wandb-id", "wandb-run.json"))
        identity: dict[str, Any] = {
            "id": environment.run_id or uuid.uuid4().hex[:12],
            "entity": environment.entity,
            "project": environment.project or PROJECT,
            "name": environment.run_name or id_file.parent.name,
        }
        # An agent has made the run already, and W&B then lets only its name be changed.
        free = ["name"] if environment.sweep_id else identity
        given = {key: str(x) for key, x in self.options.items() if x and key in free}
        identity |= given
        if not id_file.exists():
            write_text(id_file, identity["id"])
        if not place_file.exists():
            write_json(place_file, {"format": 1, **identity})
        identity = json.loads(place_file.read_bytes()) | {"id": id_file.read_text("utf-8")}
        del identity["format"]
        if not given.items() <= identity.items():
            _say(f"This folder goes on in its own W&B run. For another, delete {id_file} and {place_file}.")
        return identity

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_logging:
                _say(f"W&B failed ({error}). Training carries on, and {self.folder.path} gets all results.")
            self.is_logging = False


def has_login() -> bool:
    """Whether W&B has a key. Without one, `wandb.init` would prompt for it."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def _end_service() -> None:
    """Stops W&B's background process, and kills it if needed. Just after a timeout, `teardown` can hang."""
    import wandb

    timer = threading.Timer(TEARDOWN_SECONDS, _kill_service)
    timer.start()
    try:
        with suppress(SystemExit):  # W&B exits with its service's status.
            wandb.teardown()
    finally:
        timer.cancel()


def _kill_service() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name().startswith("wandb-core"):
                child.kill()


def _say(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)
