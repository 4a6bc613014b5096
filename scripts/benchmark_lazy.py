"""Lazy images at 224 pixels: their speed beside a bare DataLoader's, and their peak memory. For Linux."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cl_replay.data import TaskStream

BATCH = 64
AUGMENT = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
TESTED = [v2.Resize(256), v2.CenterCrop(224)]


def write_photos(root: Path, count: int) -> None:
    """JPEGs of about ImageNet's size, in four classes, and a tenth as many to test on."""
    rng = np.random.default_rng(0)
    grain = rng.integers(-20, 20, (375, 500, 3))
    for split, size in (("train", count), ("test", count // 10)):
        for number in range(size):
            shapes = Image.fromarray(rng.integers(20, 235, (12, 16, 3), dtype=np.uint8)).resize((500, 375))
            (folder := root / split / str(number % 4)).mkdir(parents=True, exist_ok=True)
            Image.fromarray((shapes + grain).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)


def images_a_second(batches: Iterable[torch.Tensor]) -> float:
    start = time.perf_counter()
    return sum(map(len, batches)) / (time.perf_counter() - start)


def speed(root: Path, workers: int, turns: int) -> None:
    stream = TaskStream(str(root), num_tasks=1, lazy=True, augment=AUGMENT, test_transform=TESTED, seed=0)
    stream.setup()
    # The transforms may act on pictures or on tensors, and the quicker way counts.
    chains = [*AUGMENT, v2.PILToTensor()], [v2.PILToTensor(), *AUGMENT]
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    loaders = [DataLoader(ImageFolder(root / "train", v2.Compose(chain)), **options) for chain in chains]
    rates = []
    for turn in range(turns + 1):  # The first starts the workers.
        rng = torch.Generator().manual_seed(turn)
        ours = images_a_second(stream.store.views(torch.randperm(stream.sizes[0], generator=rng).split(BATCH), rng))
        rates.append((ours, *(images_a_second(x for x, _ in loader) for loader in loaders)))
    ours, *bare = zip(*rates[1:], strict=True)
    theirs = max(bare, key=statistics.median)
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    print(
        f"{workers} workers: {statistics.median(ours):.0f} images a second, and {statistics.median(theirs):.0f} "
        f"from a DataLoader; a ratio of {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def peak_megabytes(root: Path) -> float:
    """Of a whole run with its workers, where a page that they share counts once."""
    flags = {
        "data.source": root,
        "data.lazy": "true",
        "data.num_tasks": 2,
        "data.augment": "[{class_path: RandomResizedCrop, init_args: {size: 224}}, RandomHorizontalFlip]",
        "data.test_transform": "[{class_path: Resize, init_args: {size: 256}}, "
        "{class_path: CenterCrop, init_args: {size: 224}}]",
        "model.replay": "Concurrent",
        "model.backbone": "MLP",
        "model.backbone.hidden": "[8]",
        "model.learning.epochs": 1,
        "model.learning.lr": 1e-5,
        "model.learning.batch_size": 16,
        "trainer.accelerator": "cpu",
        "run_dir": root.with_suffix(".run"),
    }
    command = [sys.executable, "-m", "cl_replay", "fit", *(f"--{name}={value}" for name, value in flags.items())]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
        time.sleep(0.1)
    if process.returncode:
        sys.exit("the run failed")
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024, help="Memory is measured at ten times as many too.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--only", choices=["speed", "memory"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(CL_REPLAY_WORKERS=str(given.workers), CL_REPLAY_DATA=name)
        write_photos(few := Path(name, "few"), given.images)
        if given.only != "memory":
            speed(few, given.workers, given.turns)
        if given.only != "speed":
            write_photos(many := Path(name, "many"), 10 * given.images)
            peaks = " and ".join(f"{peak_megabytes(root):,.0f}" for root in (few, many))
            print(f"{given.images:,} and {10 * given.images:,} images: peaks of {peaks} MiB")


if __name__ == "__main__":
    main()
