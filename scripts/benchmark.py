"""Training images a second: `cl-replay fit`, Avalanche's replay, a bare PyTorch loop and stock Lightning, in turns.

All four train the same network with one head, for one epoch of each task. Each has its own process, so that none
tunes another's, and warms up before it is timed. The images are generated, unless you name a source.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from benchmark_contestants import Work, avalanche, bare, lightning, ours

from cl_replay.common.devices import device_name
from cl_replay.data import TaskStream

CONTESTANTS = (ours, avalanche, bare, lightning)
# Avalanche would need minutes for a round of the whole stream, so it gets this share of it.
AVALANCHES_SHARE = {"online": 0.1, "mlp": 0.25, "resnet": 1}
WARM_UP_IMAGES = 5
"""Of each class."""


def images_by_class(source: str | None, classes: int, count: int, shape: tuple[int, ...]) -> list[np.ndarray]:
    if source is not None:
        x, y = TaskStream(source).read().halves()[0]
        return [x[y == label][:count].numpy() for label in range(classes)]
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 60, (classes, *shape), dtype=np.uint8)
    return [pattern + rng.integers(0, 60, (count, *shape), dtype=np.uint8) for pattern in patterns]


def saved(folder: str, by_class: list[np.ndarray], count: int) -> str:
    arrays, path = {}, f"{folder}/{len(by_class)}-{count}.npz"
    for split, limit in (("train", count), ("test", 2)):
        arrays[f"x_{split}"] = np.concatenate([own[:limit] for own in by_class])
        arrays[f"y_{split}"] = np.repeat(np.arange(len(by_class)), [len(own[:limit]) for own in by_class])
    np.savez(path, **arrays)
    return path


def race(pools: dict, works: dict, warm_up: Work, rounds: int) -> list[str]:
    """The cells of a row. A ratio is taken within each round."""
    speeds = {run: [] for run in CONTESTANTS}
    for run in CONTESTANTS:
        pools[run].submit(run, warm_up).result()
    for turn in range(rounds):
        for run in CONTESTANTS[turn % 4 :] + CONTESTANTS[: turn % 4]:
            images, seconds = pools[run].submit(run, works[run]).result()
            speeds[run].append(images / seconds)
    cells = [f"{statistics.median(speeds[run]):,.0f}" for run in CONTESTANTS]
    for other in CONTESTANTS[1:]:
        ratios = [mine / theirs for mine, theirs in zip(speeds[ours], speeds[other], strict=True)]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def main() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=list(AVALANCHES_SHARE), default=list(AVALANCHES_SHARE))
    parser.add_argument("--mnist", help="a source of MNIST, for the two MLPs")
    parser.add_argument("--cifar", help="a source of CIFAR-100, for the ResNet")
    parser.add_argument("--per_digit", type=int, default=6000, help="the MLPs' images of each class")
    parser.add_argument("--per_class", type=int, default=64, help="the ResNet's images of each class")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "mps"], default=accelerator.type if accelerator else "cpu"
    )
    args = parser.parse_args()
    device = "cpu" if args.device == "cpu" else device_name(torch.device(args.device))
    print(f"{device}, torch {torch.__version__}: median (range) of {args.rounds} rounds\n")
    others = ["Avalanche", "bare loop", "Lightning"]
    print(f"| workload | threads | ours | {' | '.join([*others, *(f'ours / {name}' for name in others)])} |")
    print("|---|" + "---:|" * 8, flush=True)
    with contextlib.ExitStack() as stack:
        folder, spawn = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        pools = {run: stack.enter_context(ProcessPoolExecutor(1, spawn)) for run in CONTESTANTS}
        for network in args.networks:
            if network == "resnet":
                tasks, count, by_class = (
                    3,
                    args.per_class,
                    images_by_class(args.cifar, 30, args.per_class, (3, 32, 32)),
                )
            else:
                tasks, count, by_class = (
                    5,
                    args.per_digit,
                    images_by_class(args.mnist, 10, args.per_digit, (1, 28, 28)),
                )
            whole = Work(network, saved(folder, by_class, count), tasks, len(by_class), args.device)
            shorter = saved(folder, by_class, max(WARM_UP_IMAGES, round(count * AVALANCHES_SHARE[network])))
            works = {ours: whole, bare: whole, lightning: whole, avalanche: replace(whole, source=shorter)}
            warm_up = replace(whole, source=saved(folder, by_class, WARM_UP_IMAGES))
            for threads in args.threads:
                for pool in pools.values():
                    pool.submit(torch.set_num_threads, threads).result()
                print(
                    f"| {' | '.join([network, str(threads), *race(pools, works, warm_up, args.rounds)])} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
