"""Carrying out a sweep's runs. Each is its own `cl-replay fit`, so that one failure cannot stop the rest."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import yaml

from cl_replay.errors import UsageError, require
from cl_replay.experiments.sweep import Run
from cl_replay.files import write_text

LOG = "output.log"
SLURM_JOB = "slurm-job"
SLURM_DEFAULTS = {"time": 24 * 60, "job_name": "cl-replay"}


def execute(run: Run, environment: dict[str, str], stop: threading.Event) -> int:
    """Start or resume a run, and return its exit code."""
    run.folder.mkdir(parents=True, exist_ok=True)
    # Under DDP on Slurm each rank comes here, so each has its own lock.
    rank = os.environ.get("SLURM_PROCID", "0")
    with (run.folder / f".job-{rank}.lock").open("w") as lock, (run.folder / LOG).open("ab") as log:
        # The child inherits the lock. If it outlives a killed sweep, the next sweep waits for it here.
        while not _try_lock(lock):
            if stop.wait(0.5):
                break
        if stop.is_set() or run.state == "finished":
            return int(run.state != "finished")
        config = run.folder / f".job-{rank}.yaml"
        write_text(config, yaml.safe_dump(run.config, sort_keys=False))
        command = [sys.executable, "-m", "cl_replay", "fit", f"--config={config}", f"--run_dir={run.folder}"]
        if run.state == "unfinished":
            command.append(f"--ckpt_path={run.folder / 'last.ckpt'}")
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, pass_fds=[lock.fileno()]
        )
        try:
            while child.poll() is None and not stop.wait(0.1):
                pass
        finally:
            child.terminate()
        return child.wait()


def run_locally(runs: list[Run], jobs: int, announce: Callable[[str], None]) -> int:
    """Returns how many runs did not finish."""
    environment, stop, failed = dict(os.environ), threading.Event(), 0
    if jobs > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores // jobs)))
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ThreadPoolExecutor(jobs) as pool:
        started = {pool.submit(execute, run, environment, stop): run for run in runs}
        try:
            for count, future in enumerate(as_completed(started), 1):
                run = started[future]
                outcome = "finished"
                if run.state != "finished":
                    failed += 1
                    outcome = f"FAILED: {future.exception() or _last_words(run, future.result())}"
                announce(f"[{count}/{len(runs)}] {run.name}: {outcome}")
        except BaseException:
            announce("Stopping. The same command carries on.")
            stop.set()
            pool.shutdown(cancel_futures=True)
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
    return failed


class SlurmJob:
    def __call__(self, run: Run) -> None:
        code = execute(run, dict(os.environ), threading.Event())
        if code in (143, -signal.SIGTERM):
            time.sleep(600)  # Pre-empted. Ending now would count as a failure, which Slurm does not requeue.
        if code:
            raise RuntimeError(_last_words(run, code))

    def checkpoint(self, run: Run) -> Any:
        """Tells submitit to requeue at the time limit too. The run's own checkpoint holds its state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, run)


def submit_to_slurm(runs: list[Run], root: Path, settings: dict[str, Any], announce: Callable[[str], None]) -> None:
    try:
        import submitit
    except ImportError as error:
        raise UsageError("--slurm needs submitit: pip install '.[slurm]' in a clone of cl_replay") from error
    require(shutil.which("sbatch") and shutil.which("squeue"), "--slurm needs sbatch and squeue on the PATH")
    queue = subprocess.run(
        ["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
    )
    require(queue.returncode == 0, f"squeue failed: {queue.stderr}")
    queued = set(queue.stdout.split())
    due = [
        r for r in runs if not (r.folder / SLURM_JOB).exists() or (r.folder / SLURM_JOB).read_text() not in queued
    ]
    executor = submitit.SlurmExecutor(root / "slurm", max_num_timeout=100)
    try:
        executor.update_parameters(**{**SLURM_DEFAULTS, **settings})
        jobs = executor.map_array(SlurmJob(), due) if due else []
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise UsageError(f"slurm: {error}") from error
    for run, job in zip(due, jobs, strict=True):
        write_text(run.folder / SLURM_JOB, job.job_id)
    announce(f"Submitted {len(due)} runs; {len(runs) - len(due)} were in the queue already.")


def _try_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _last_words(run: Run, code: int) -> str:
    lines = (run.folder / LOG).read_text(errors="replace").strip().splitlines()
    return f"{lines[-1].strip() if lines and code >= 0 else 'killed'} (exit {code}; see {run.folder / LOG})"
