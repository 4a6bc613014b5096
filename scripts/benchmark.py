"""Training images a second: `cl-replay fit`, Avalanche's Replay and a bare PyTorch loop, taking turns.

All three train the same network with one head, for one epoch of each task. A batch is 128 images, and from the
second task on half of them are replayed. Each has its own process, so that none tunes another's.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from cl_replay.cli.main import main as cl_replay
from cl_replay.data.benchmarks import import_avalanche
from cl_replay.data.sources import load_source
from cl_replay.data.storage import data_folder
from cl_replay.models import MLP, ResNet18
from cl_replay.tuning import tuned_process

BATCH, MEMORY = 128, 500


@dataclass(frozen=True)
class Work:
    network: str
    source: str
    tasks: int
    classes: int
    device: str

    def model(self) -> nn.Module:
        backbone, features = (
            (MLP().build([784]), 400) if self.is_mlp else (ResNet18(width=20).build([3, 32, 32]), 160)
        )
        return nn.Sequential(backbone, nn.Linear(features, self.classes)).to(self.device)

    def optimizer(self, model: nn.Module, **options) -> torch.optim.Optimizer:
        if self.is_mlp:
            return torch.optim.Adam(model.parameters(), **options)
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, **options)

    def clock(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @property
    def is_mlp(self) -> bool:
        return self.network == "mlp"


def ours(work: Work) -> tuple[int, float]:
    flags = {"data.source": work.source, "data.num_tasks": work.tasks, "data.scenario": "class"}
    flags |= {"data.class_order": list(range(work.classes)), "trainer.accelerator": work.device}
    flags |= {"model.buffer": "TaskBalanced", "model.buffer.capacity": MEMORY, "model.learning.mixing": "share"}
    flags |= {"model.learning.epochs": 1, "model.learning.weight_decay": 0}
    if work.is_mlp:
        flags |= {"model.backbone": "MLP", "model.learning.optimizer": "Adam", "model.learning.lr": 0.001}
    else:
        flags |= {"model.backbone": "ResNet18", "model.backbone.width": 20}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        cl_replay(["fit", f"--run_dir={folder}", *(f"--{flag}={value}" for flag, value in flags.items())])
        results = json.loads(Path(folder, "results.json").read_text())
    return results["samples_trained"], results["train_seconds"]


class Pictures(torch.utils.data.Dataset):
    """Gives images the way that torchvision's CIFAR-100 does."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.data, self.targets = x.permute(0, 2, 3, 1).contiguous().numpy(), y.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int):
        return Image.fromarray(self.data[index]), self.targets[index]


@cache
def avalanche_benchmark(work: Work):
    benchmarks = import_avalanche().benchmarks
    if work.is_mlp:
        return benchmarks.SplitMNIST(work.tasks, shuffle=False, dataset_root=data_folder())
    source = load_source(work.source)
    standard = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.48, 0.27)])
    train, test = Pictures(source.x_train, source.y_train), Pictures(source.x_test, source.y_test)
    return benchmarks.nc_benchmark(train, test, work.tasks, False, shuffle=False, train_transform=standard)


def avalanche(work: Work) -> tuple[int, float]:
    """As it comes: PyTorch's default layers, memory format and optimizer, and here with no metrics or loggers."""
    library, benchmark, counts = import_avalanche(), avalanche_benchmark(work), []
    model = work.model().to(memory_format=torch.contiguous_format)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.__class__ = nn.BatchNorm2d
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    # What its Replay strategy adds to Naive, with the two halves of a batch set to make 128.
    replay = library.training.plugins.ReplayPlugin(MEMORY, batch_size=BATCH // 2, batch_size_mem=BATCH // 2)
    options = {"train_mb_size": BATCH, "device": work.device, "evaluator": None, "plugins": [replay]}
    with warnings.catch_warnings(record=True):
        learner = library.training.Naive(model=model, optimizer=work.optimizer(model), **options)
        start = work.clock()
        learner.train(benchmark.train_stream)
    return sum(counts), work.clock() - start


@tuned_process()
def bare(work: Work) -> tuple[int, float]:
    """Standardised in advance and on the device, with all of our tuning, and no checkpoints or logs."""
    torch.backends.cudnn.benchmark = True
    source, model = load_source(work.source), work.model()
    x, y = source.x_train.float(), source.y_train.to(work.device)
    x = ((x - x.mean()) / x.std()).to(work.device)
    x = x.flatten(1) if work.is_mlp else x.contiguous(memory_format=torch.channels_last)
    tasks = [
        (source.y_train * work.tasks // work.classes == task).nonzero().flatten() for task in range(work.tasks)
    ]
    start, images, kept = work.clock(), 0, []
    for rows in tasks:
        optimizer, rows = work.optimizer(model, fused=True), rows[torch.randperm(len(rows))]
        order = rows
        if kept:
            memory = torch.cat([old[: MEMORY // len(kept)] for old in kept])
            order = torch.stack([rows, memory[torch.randint(len(memory), rows.shape)]], 1).flatten()
        for batch in order.to(work.device).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(x.index_select(0, batch) if work.is_mlp else x[batch]), y[batch]
            ).backward()
            optimizer.step()
        images += len(order)
        kept.append(rows)
    return images, work.clock() - start


def race(work: Work, rounds: int) -> None:
    contestants, speeds, images = (ours, avalanche, bare), {}, {}
    with contextlib.ExitStack() as stack:
        pools = {
            run: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for run in contestants
        }
        for pool in pools.values():
            pool.submit(time.sleep, 0).result()  # All imports are over before any timing.
        for turn in range(rounds):
            for run in contestants[turn % 3 :] + contestants[: turn % 3]:
                images[run], seconds = pools[run].submit(run, work).result()
                speeds.setdefault(run, []).append(images[run] / seconds)

    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    print(f"{work.network} on {work.device}, {torch.get_num_threads()} threads: median (range) of {rounds} rounds")
    for run in contestants:
        ratios = [mine / theirs for mine, theirs in zip(speeds[ours], speeds[run], strict=True)]
        against = f"; ours is {spread(ratios, '.2f')} times this" * (run is not ours)
        print(f"  {run.__name__:<10}{images[run]:>8,} images at {spread(speeds[run], ',.0f')}{against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar100", help="the source of CIFAR-100")
    parser.add_argument("--networks", nargs="+", choices=["mlp", "resnet"], default=["mlp", "resnet"])
    parser.add_argument("--per_class", type=int, default=64, help="CIFAR images of each class; 500 is all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if "mlp" in args.networks:
        race(Work("mlp", "mnist", 5, 10, args.device), args.rounds)
    if "resnet" in args.networks:
        source, arrays = load_source(args.cifar), {}
        for split, count in (("train", args.per_class), ("test", 5)):
            x, y = getattr(source, f"x_{split}"), getattr(source, f"y_{split}")
            rows = torch.cat([(y == label).nonzero().flatten()[:count] for label in range(30)])
            arrays |= {f"x_{split}": x[rows].numpy(), f"y_{split}": y[rows].numpy()}
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := f"{folder}/three-tasks.npz", **arrays)
            race(Work("resnet", path, 3, 30, args.device), args.rounds)


if __name__ == "__main__":
    main()
