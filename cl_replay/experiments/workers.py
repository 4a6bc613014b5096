"""Trains a sweep's runs on this machine, several at a time."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait
from typing import Any

import torch

from cl_replay.experiments.job import Run

# On macOS, system libraries crash in a forked process.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def run_locally(runs: list[Run], jobs: int) -> None:
    """Trains up to `jobs` runs at a time. Each has its own process, so that a crash does not affect the others."""
    multiprocessing.set_forkserver_preload(["cl_replay.cli.preload"])
    if jobs > 1:
        _divide_cores_and_memory(jobs)
    waiting, running, free_gpus = list(runs), dict[Any, Any](), _gpus_in_turn(jobs)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        for count in range(1, len(runs) + 1):
            while waiting and free_gpus:
                run, gpu = waiting.pop(0), free_gpus.pop(0)
                own_gpu = {"CUDA_VISIBLE_DEVICES": gpu} if gpu and _takes_any_gpu(run) else {}
                process = run.start(START_METHOD, os.environ | own_gpu)
                running[process.sentinel] = process, run, gpu
            process, run, gpu = running.pop(wait(running)[0])
            process.join()
            free_gpus.append(gpu)
            outcome = "finished" if run.state == "finished" else f"FAILED: {run.failure(process.exitcode)}"
            if "out of memory" in outcome and jobs > 1:
                outcome += f". {jobs} runs share this machine: lower --jobs, and run this again"
            print(f"[{count}/{len(runs)}] {run.name}: {outcome}", flush=True)
    finally:
        signal.signal(signal.SIGTERM, previous)
        for process, run, _ in running.values():
            process.terminate()  # It saves a checkpoint, and Python waits for it before it exits.
            print(f"Stopping {run.name}. The same command carries on.")


def _divide_cores_and_memory(jobs: int) -> None:
    """Gives each job an equal share, through environment variables, which libraries read when they are imported."""
    from cl_replay.data.storage import memory_budget

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // jobs)))
    os.environ.setdefault("CL_REPLAY_MEMORY_MB", str(memory_budget() // jobs // 2**20))


def _gpus_in_turn(jobs: int) -> list[str]:
    """Each job's GPU as `CUDA_VISIBLE_DEVICES` names it, or "" if there is no need to give it one."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if jobs == 1 or not count:
        return [""] * jobs
    return [named.split(",")[job % count].strip() if named else str(job % count) for job in range(jobs)]


def _takes_any_gpu(run: Run) -> bool:
    """Whether the sweep may choose this run's GPU. It always may for a user's function."""
    trainer = run.config.get("trainer")
    return not trainer or (str(trainer["devices"]) == "1" and trainer["accelerator"] != "cpu")
