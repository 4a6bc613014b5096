"""Start-up times, and how time, peak memory and checkpoints grow with the samples and the tasks. For Linux."""

import argparse
import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PARTS = ["start", "long", "large"]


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


def write_many_classes(path: Path) -> None:
    """1,000 classes, each with 40 training and 10 test vectors."""
    np.savez(path, x=np.random.default_rng(0).normal(size=(50_000, 32)), y=np.arange(50_000) % 1000)


def long_streams(folder: Path) -> None:
    """Small tasks, so that any cost which grows with the stream shows."""
    write_many_classes(data := folder / "many.npz")
    flags = [f"--data.source={data}", "--data.classes_per_task=5", "--data.scenario=class", "--model.backbone=MLP"]
    flags += ["--model.backbone.hidden=[100]", "--model.learning.lr=0.001", "--model.learning.epochs=2"]
    limited = [*flags, "--model.buffer=TaskBalanced", "--model.buffer.capacity=200"]
    seconds: dict[int, list[float]] = {50: [], 200: []}
    for turn in range(5):
        for tasks, found in seconds.items():
            fit(run := folder / f"long-{tasks}-{turn}", *limited, f"--data.num_tasks={tasks}")
            found.append(json.loads((run / "results.json").read_text())["train_seconds"] / tasks)
    ratios = [long / short for short, long in zip(*seconds.values(), strict=True)]
    each = " and ".join(f"{1000 * statistics.median(found):.1f}" for found in seconds.values())
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"50 and 200 tasks: {each} ms a task, a ratio of {spread}", flush=True)

    for kept in (0, 40):
        run = folder / f"kept-{kept}"
        settings = ["--data.num_tasks=2", "--data.classes_per_task=[999,1]", "--model.objective=DERPlusPlus"]
        # Stopped after the first of the last task's two epochs.
        steps = 2 * math.ceil(999 * 40 / 128) + math.ceil((999 * kept + 40) / 128)
        fit(run, *flags, *settings, f"--model.buffer.samples={kept}", f"--trainer.max_steps={steps}")
        beside = sum(file.stat().st_size for file in run.glob("*.data"))
        sizes = f"{(run / 'last.ckpt').stat().st_size / 1e6:.2f} MB an epoch, and {beside / 1e6:.0f} MB once"
        print(f"DER++ with {999 * kept:,} kept samples: {sizes}", flush=True)


def start_up() -> None:
    starts = {
        "cl-replay --help": ["-m", "cl_replay", "--help"],
        "import torch": ["-c", "import torch"],
        "from cl_replay import Hybrid": ["-c", "from cl_replay import Hybrid"],
    }
    rounds = [[run(*arguments)[0] for arguments in starts.values()] for _ in range(7)]
    for name, seconds in zip(starts, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)


def large_streams(folder: Path, cifar: str) -> None:
    mlp = ["--model.backbone=MLP", "--model.learning.epochs=1", "--model.learning.lr=0.001"]
    mlp += ["--model.buffer=TaskBalanced", "--model.buffer.capacity=500"]
    for tasks, per_task in ((10, 5000), (10, 50_000), (100, 5000)):
        write_noise(data := folder / "noise.npz", tasks, per_task)
        step, peak = fit(folder / f"{tasks}-{per_task}", *mlp, f"--data.source={data}", f"--data.num_tasks={tasks}")
        size = data.stat().st_size / 2**20
        print(
            f"{tasks} tasks of {per_task:,} ({size:.0f} MB): {step:.2f} ms a step, peak {peak:.0f} MB", flush=True
        )
    flags = ["--config=cifar100-cpu", f"--data.source={cifar}", "--data.num_tasks=10", "--data.classes_per_task=10"]
    _, peak = fit(folder / "cifar", *flags, "--model.learning.epochs=1", "--model.review.epochs=1")
    print(f"Split-CIFAR-100, narrow network, hybrid replay: peak {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar100", help="the source of CIFAR-100")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "start" in args.parts:
            start_up()
        if "long" in args.parts:
            long_streams(Path(folder))
        if "large" in args.parts:
            large_streams(Path(folder), args.cifar)


if __name__ == "__main__":
    main()
