"""Carrying out a sweep's runs on Slurm."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.experiments.sweep import Run
from cl_replay.experiments.workers import Worker
from cl_replay.files import write_text

JOB_ID = "slurm-job"
DEFAULTS = {"time": 24 * 60, "job_name": "cl-replay"}


class SlurmJob:
    def __call__(self, run: Run) -> None:
        worker = Worker(dict(os.environ), forks=False)
        try:
            code = worker.train(run)
        finally:
            worker.stop()
        if code in (143, -signal.SIGTERM):
            time.sleep(600)  # Pre-empted. Ending now would count as a failure, which Slurm does not requeue.
        if code:
            raise RuntimeError(run.last_words(code))

    def checkpoint(self, run: Run) -> Any:
        """Tells submitit to requeue at the time limit too. The run's own checkpoint holds its state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, run)


def submit(runs: list[Run], root: Path, settings: dict[str, Any], announce: Callable[[str], None]) -> None:
    queued = _queued()
    due = [run for run in runs if _job_of(run.folder) not in queued]
    jobs = _submitted(root, settings, SlurmJob(), due)
    for run, job in zip(due, jobs, strict=True):
        write_text(run.folder / JOB_ID, job)
    announce(f"Submitted {len(due)} runs; {len(runs) - len(due)} were in the queue already.")


def submit_after(runs: list[Run], root: Path, settings: dict[str, Any], arguments: list[str]) -> None:
    """A job that runs `cl-replay` with these arguments once the runs have ended. It replaces an earlier one."""
    queued = _queued()
    if _job_of(root) in queued:
        subprocess.run(["scancel", _job_of(root)], check=False)
    arrays = sorted({job.partition("_")[0] for run in runs if (job := _job_of(run.folder)) in queued})
    after = {"dependency": ":".join(["afterany", *arrays])} if arrays else {}
    [job] = _submitted(root, settings | after, _command, [arguments])
    write_text(root / JOB_ID, job)


def _command(arguments: list[str]) -> None:
    from submitit.helpers import clean_env

    if os.environ.get("SLURM_PROCID", "0") == "0":
        kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
        with clean_env():  # The jobs that it submits would inherit this one's variables.
            subprocess.run([sys.executable, "-m", "cl_replay", *arguments], check=True, env=os.environ | kept)


def _submitted(root: Path, settings: dict[str, Any], job: Callable[[Any], None], inputs: list[Any]) -> list[str]:
    try:
        import submitit
    except ImportError as error:
        raise UsageError("--slurm needs submitit: pip install '.[slurm]' in a clone of cl_replay") from error
    executor = submitit.SlurmExecutor(root / "slurm", max_num_timeout=100)
    try:
        executor.update_parameters(**{**DEFAULTS, **settings})
        return [each.job_id for each in executor.map_array(job, inputs)] if inputs else []
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise UsageError(f"slurm: {error}") from error


def _queued() -> set[str]:
    require(shutil.which("sbatch") and shutil.which("squeue"), "--slurm needs sbatch and squeue on the PATH")
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    queue = subprocess.run(command, capture_output=True, text=True)
    require(queue.returncode == 0, f"squeue failed: {queue.stderr}")
    return set(queue.stdout.split())


def _job_of(folder: Path) -> str:
    return (folder / JOB_ID).read_text() if (folder / JOB_ID).exists() else ""
