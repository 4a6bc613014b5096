"""Streams in which every task has all classes, and the inputs change."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from cl_replay.common.limits import check_samples
from cl_replay.common.seeding import generator
from cl_replay.data import storage
from cl_replay.data.permuted_rows import PermutedRows
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require


def permuted(task: Task, count: int, seed: int) -> list[Task]:
    """Task 0 as it is, and each later one with its own order of pixels or features."""

    def shuffle(x: Tensor, number: int) -> PermutedRows:
        pixels = x.shape[2:].numel() if x.ndim == 4 else x.shape[-1]
        order = torch.randperm(pixels, generator=generator(seed, "permutation", number))
        return PermutedRows(x, (order if number else torch.arange(pixels))[None])

    return _variations(task, count, shuffle)


def rotated(task: Task, count: int, seed: int) -> list[Task]:
    """Task `t` turned anticlockwise by `180 t / count` degrees."""
    require(task.train.x.ndim == 4, "a rotated stream needs images")

    def turn(x: Tensor, number: int) -> Tensor:
        turned = (rotate(chunk, 180 * number / count, InterpolationMode.BILINEAR) for chunk in storage.chunks(x))
        return storage.collect(turned, len(x)) if number else x

    return _variations(task, count, turn)


def _variations(task: Task, count: int, change: Callable[[Tensor, int], Any]) -> list[Task]:
    check_samples(f"{count} tasks", [count * len(task.train.y), *task.train.x.shape[1:]])

    def vary(samples: Samples, number: int) -> Samples:
        return Samples(change(samples.x, number), samples.y)

    return [replace(task, train=vary(task.train, n), test=vary(task.test, n)) for n in range(count)]
