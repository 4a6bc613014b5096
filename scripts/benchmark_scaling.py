"""Start-up times, and how time per step and peak memory grow with the samples and the tasks. For Linux."""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def run(*arguments: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of a Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def fit(folder: Path, *flags: str) -> tuple[float, float]:
    """Milliseconds a step, checkpoints included, and peak megabytes."""
    _, peak = run("-m", "cl_replay", "fit", f"--run_dir={folder}", "--trainer.accelerator=cpu", *flags)
    steps = int(list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))[-1]["step"])
    return 1000 * json.loads((folder / "results.json").read_text())["train_seconds"] / steps, peak


def write_noise(path: Path, tasks: int, per_task: int) -> None:
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", tasks * per_task), ("test", tasks * 10)):
        arrays[f"x_{split}"] = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % (2 * tasks)
    np.savez(path, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar100", help="the source of CIFAR-100")
    cifar = parser.parse_args().cifar

    starts = {
        "cl-replay --help": ["-m", "cl_replay", "--help"],
        "import torch": ["-c", "import torch"],
        "from cl_replay import Hybrid": ["-c", "from cl_replay import Hybrid"],
    }
    rounds = [[run(*arguments)[0] for arguments in starts.values()] for _ in range(7)]
    for name, seconds in zip(starts, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)

    mlp = ["--model.backbone=MLP", "--model.learning.epochs=1", "--model.learning.lr=0.001"]
    mlp += ["--model.buffer=TaskBalanced", "--model.buffer.capacity=500"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for tasks, per_task in ((10, 5000), (10, 50_000), (100, 5000)):
            write_noise(data := folder / "noise.npz", tasks, per_task)
            step, peak = fit(
                folder / f"{tasks}-{per_task}", *mlp, f"--data.source={data}", f"--data.num_tasks={tasks}"
            )
            size = data.stat().st_size / 2**20
            print(
                f"{tasks} tasks of {per_task:,} ({size:.0f} MB): {step:.2f} ms a step, peak {peak:.0f} MB",
                flush=True,
            )
        flags = [
            "--config=cifar100-cpu",
            f"--data.source={cifar}",
            "--data.num_tasks=10",
            "--data.classes_per_task=10",
        ]
        _, peak = fit(folder / "cifar", *flags, "--model.learning.epochs=1", "--model.review.epochs=1")
        print(f"Split-CIFAR-100, narrow network, hybrid replay: peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
