"""Streams whose task boundaries are blurred."""

import torch

from cl_replay.data.tasks import Samples
from cl_replay.errors import require
from cl_replay.seeding import generator


def blurred(train: Samples, sizes: list[int], share: float, seed: int) -> tuple[Samples, list[int]]:
    """`share` of each task's samples are dealt out in turn to the others. Returns all by arrival, and the sizes."""
    count = len(sizes)
    require(count > 1, "data.blurry needs two tasks or more")
    arrivals = []
    for task, size in enumerate(sizes):
        leaving = torch.randperm(size, generator=generator(seed, "blurry", task))[
            : min(round(share * size), size - 1)
        ]
        arrival = torch.full((size,), task)
        arrival[leaving] = (task + 1 + torch.arange(len(leaving)) % (count - 1)) % count
        arrivals.append(arrival)
    every = torch.cat(arrivals)
    moved = every != torch.repeat_interleave(torch.tensor(sizes))
    require(moved.any(), f"data.blurry {share:g} moves no sample of tasks this small: raise it")
    return train.take(every.argsort(stable=True)), every.bincount().tolist()
