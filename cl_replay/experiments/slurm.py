"""Carrying out a sweep's runs on Slurm."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cl_replay.common.files import write_text
from cl_replay.errors import UsageError, require
from cl_replay.experiments.job import Run
from cl_replay.experiments.runs import SLURM_JOB

DEFAULTS = {"time": 24 * 60, "job_name": "cl-replay"}
OF_THIS_JOB = "SLURM_(?!CONF)|SLURMD_|SRUN_|SUBMITIT_"


class SlurmJob:
    def __call__(self, run: Run) -> None:
        process = run.start("spawn", {})  # In this process, submitit handles the signals.
        try:
            process.join()
        finally:
            process.terminate()
        if process.exitcode in (143, -signal.SIGTERM):
            time.sleep(600)  # Pre-empted. Ending now would count as a failure, which Slurm does not requeue.
        if process.exitcode:
            raise RuntimeError(run.failure(process.exitcode))

    def checkpoint(self, run: Run) -> Any:
        """Tells submitit to requeue at the time limit too. The run's own checkpoint holds its state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, run)


def submit(runs: list[Run], root: Path, settings: dict[str, Any]) -> None:
    """Submits the runs that are not in the queue as one array."""
    queued = _queued()
    due = {run.folder: run for run in runs if _job_of(run.folder) not in queued}
    if due:
        _submit(root, settings, SlurmJob(), due)
    print(f"Submitted {len(due)} runs; {len(runs) - len(due)} were in the queue already.")


def submit_after(runs: list[Run], root: Path, settings: dict[str, Any], arguments: list[str]) -> None:
    """Submits a job that runs `cl-replay` with these arguments once the runs have ended.

    If an earlier such job is still in the queue, it is cancelled.
    """
    queued = _queued()
    if _job_of(root) in queued:
        subprocess.run(["scancel", _job_of(root)], check=False)
    arrays = {job.partition("_")[0] for run in runs if (job := _job_of(run.folder)) in queued}
    after = {"dependency": f"afterany:{':'.join(arrays)}"} if arrays else {}
    _submit(root, settings | after, _command, {root: arguments})
    print("A further job will choose, and submit the chosen runs.")


def _command(arguments: list[str]) -> None:
    if os.environ.get("SLURM_PROCID", "0") == "0":
        # The jobs that it submits would inherit this one's variables.
        kept = {name: value for name, value in os.environ.items() if not re.match(OF_THIS_JOB, name)}
        subprocess.run([sys.executable, "-m", "cl_replay", *arguments], check=True, env=kept)


def _submit(root: Path, settings: dict[str, Any], job: Callable[[Any], None], inputs: dict[Path, Any]) -> None:
    """Submits a job for each input, and writes its id into that input's folder."""
    try:
        import submitit
    except ImportError as error:
        raise UsageError("--slurm needs submitit: pip install '.[slurm]' in a clone of cl_replay") from error
    executor = submitit.SlurmExecutor(root / "slurm", max_num_timeout=100)
    try:
        executor.update_parameters(**DEFAULTS | settings)
        for folder, submitted in zip(inputs, executor.map_array(job, inputs.values()), strict=True):
            write_text(folder / SLURM_JOB, submitted.job_id)
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise UsageError(f"slurm: {error}") from error


def _queued() -> set[str]:
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    queue = subprocess.run(command, capture_output=True, text=True)
    require(queue.returncode == 0, f"squeue failed: {queue.stderr}")
    return set(queue.stdout.split())


def _job_of(folder: Path) -> str:
    return (folder / SLURM_JOB).read_text() if (folder / SLURM_JOB).exists() else ""
