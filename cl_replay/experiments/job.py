"""One run of a sweep, and the process in which it trains."""

import atexit
import gc
import io
import multiprocessing
import os
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from cl_replay.common.files import write_text
from cl_replay.errors import DivergedError
from cl_replay.experiments.function import call_function
from cl_replay.experiments.identity import Config, Stamps, require_unchanged
from cl_replay.experiments.naming import full_name
from cl_replay.experiments.runs import DIVERGED, LOG, state_of


@dataclass
class Run:
    condition: str
    variant: str
    seed: int
    config: Config
    folder: Path
    stamps: Stamps

    @property
    def name(self) -> str:
        return full_name(self.condition, self.variant, f"seed {self.seed}")

    @property
    def state(self) -> str:
        return state_of(self.folder)

    def start(self, method: str, environment: dict[str, str]) -> BaseProcess:
        """Starts a process that trains this run. `method` is a start method of `multiprocessing`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / LOG).touch()
        context: Any = multiprocessing.get_context(method)
        process = context.Process(target=_train_in_process, args=(self, environment))
        process.start()
        return process

    def failure(self, exit_code: Any) -> str:
        """Says why the run failed. The log's last line gives the cause, unless a signal ended the process."""
        log = (self.folder / LOG).read_text("utf-8", errors="replace")
        cause = log.strip().rpartition("\n")[2] if exit_code >= 0 else "killed"
        return f"{cause} (exit {exit_code}; see {self.folder / LOG})"

    def train(self) -> None:
        """Starts or resumes the run in this process, and leaves a marker if it diverges."""
        # Under DDP on Slurm each rank comes here, so each has its own files.
        job = self.folder / f".job-{os.environ.get('SLURM_PROCID', '0')}.yaml"
        with FileLock(f"{job}.lock"):  # If a run has outlived a killed sweep, the next sweep waits for it here.
            if self.state == "finished":
                return
            require_unchanged(self.stamps)
            (self.folder / DIVERGED).unlink(missing_ok=True)
            try:
                if "function" in self.config:
                    call_function(self.config, self.seed, self.folder)
                else:
                    self._fit(job)
            except (DivergedError, SystemExit) as stop:
                if isinstance(stop, DivergedError) or stop.code == DivergedError.EXIT_CODE:
                    (self.folder / DIVERGED).touch()
                raise

    def _fit(self, job: Path) -> None:
        write_text(job, yaml.safe_dump(self.config | {"seed_everything": self.seed}, sort_keys=False))
        sys.argv[1:] = ["fit", f"--config={job}", f"--run_dir={self.folder}"]
        if self.state == "unfinished":
            sys.argv.append(f"--ckpt_path={self.folder / 'last.ckpt'}")
        # As `python -m cl_replay`, because Lightning starts DDP's other processes by repeating the main command.
        runpy.run_module("cl_replay", run_name="__main__", alter_sys=True)


def _train_in_process(run: Run, environment: dict[str, str]) -> None:
    sweep: Any = multiprocessing.parent_process()
    if not sweep.is_alive():  # It was stopped while this process was being started.
        return
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # The run's data loaders start their workers as usual.
    with (run.folder / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        run.train()
    finally:
        # A forked process ends without these steps of a normal exit, on which loggers and users' code rely.
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            if issubclass(type(each), io.IOBase):
                with suppress(OSError, ValueError):
                    each.flush()
