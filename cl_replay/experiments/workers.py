"""The processes that train a sweep's runs, and each one's share of the machine."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import yaml

from cl_replay.errors import require
from cl_replay.experiments.runs import LOG
from cl_replay.experiments.sweep import Run
from cl_replay.files import write_text

LEAST_GPU_BYTES = 2**30
"""For a process's CUDA context, its libraries and a small network."""
JOB = (sys.executable, "-m", "cl_replay.cli.job")
MAY_FORK = sys.platform == "linux"  # On macOS, system libraries crash in a forked process.


class Worker:
    """Trains one run at a time. With `forks`, they come from one process that has imported the libraries."""

    def __init__(self, environment: dict[str, str], gpu: str | None = None, forks: bool = MAY_FORK) -> None:
        self.environment, self.gpu, self.forks = environment, gpu, forks
        self._server: subprocess.Popen | None = None
        self._busy: subprocess.Popen | None = None
        self._stopped = False
        self._starting = threading.Lock()

    def train(self, run: Run, *flags: str) -> int:
        """Start or resume a run, and return its exit code."""
        # Under DDP on Slurm each rank comes here, so each has its own file.
        config = run.folder / f".job-{os.environ.get('SLURM_PROCID', '0')}.yaml"
        write_text(config, yaml.safe_dump(run.config, sort_keys=False))
        write_text(config.with_suffix(".stamps"), json.dumps(run.stamps))
        request, takes_any_gpu = (
            [str(config), *flags],
            "function" in run.config or _takes_any_one_device(run.config["trainer"]),
        )
        environment = self._own_environment() if takes_any_gpu else self.environment
        with (run.folder / LOG).open("ab") as log, self._starting:
            if self._stopped:
                return 1
            if self.forks and takes_any_gpu:
                process = self._busy = self._running_server(log)
            else:
                options: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": environment}
                process = self._busy = subprocess.Popen([*JOB, *request], **options)
        return _ask(process, request) if process is self._server else process.wait()

    def stop(self) -> None:
        """Ends the present run, and lets no other start. Any thread may call it."""
        with self._starting:
            self._stopped = True
            if self._busy is not None:
                self._busy.terminate()

    def close(self) -> None:
        if self._server is not None:
            self._server.communicate()

    def _running_server(self, log: Any) -> subprocess.Popen:
        if self._server is None or self._server.poll() is not None:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._server = subprocess.Popen(JOB, env=self._own_environment(), bufsize=0, **pipes)
        return self._server

    def _own_environment(self) -> dict[str, str]:
        return self.environment if self.gpu is None else self.environment | {"CUDA_VISIBLE_DEVICES": self.gpu}


def local_workers(jobs: int) -> list[Worker]:
    """Workers that divide the cores and the memory, and take the visible GPUs in turn."""
    environment = dict(os.environ)
    if jobs == 1:
        return [Worker(environment)]
    from cl_replay.data.storage import memory_budget

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment.setdefault("OMP_NUM_THREADS", str(max(1, cores // jobs)))
    environment.setdefault("CL_REPLAY_MEMORY_MB", str(memory_budget() // jobs // 2**20))
    gpus = visible_gpus()
    return [Worker(environment, gpus[number % len(gpus)] if gpus else None) for number in range(jobs)]


def require_room_on_gpus(jobs: int) -> None:
    """Refuses more runs on a GPU than even small ones have room for."""
    import torch

    gpus = visible_gpus()
    for number, name in enumerate(gpus if jobs > len(gpus) else ()):
        sharing, free = len(range(number, jobs, len(gpus))), torch.cuda.mem_get_info(number)[0]
        require(
            sharing * LEAST_GPU_BYTES <= free or sharing == 1,
            f"--jobs {jobs} puts {sharing} runs on GPU {name}, whose {free / 2**30:.1f} GiB of free memory hold at "
            f"most {max(1, free // LEAST_GPU_BYTES)}: lower it",
        )


def visible_gpus() -> list[str]:
    """The GPUs as `CUDA_VISIBLE_DEVICES` names them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(n) for n in range(count)]


def _takes_any_one_device(trainer: dict[str, Any]) -> bool:
    return str(trainer["devices"]) == "1" and trainer["num_nodes"] == 1 and trainer["strategy"] == "auto"


def _ask(server: subprocess.Popen, request: list[str]) -> int:
    assert server.stdin is not None and server.stdout is not None
    with suppress(BrokenPipeError):
        server.stdin.write(f"{json.dumps(request)}\n".encode())
    answer = server.stdout.readline()
    return int(answer) if answer else server.wait()
