"""Streams in which every task has all classes, and the inputs change."""

from dataclasses import replace

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require
from cl_replay.seeding import generator


def permuted(task: Task, count: int, seed: int) -> list[Task]:
    """Task 0 as it is, and each later one with its own order of pixels or features."""

    def shuffle(x: Tensor, number: int) -> Tensor:
        flat = x.flatten(2) if x.ndim == 4 else x
        order = torch.randperm(flat.shape[-1], generator=generator(seed, "permutation", number))
        return flat[..., order].reshape(x.shape)

    return [task, *(_changed(task, shuffle(task.train.x, n), shuffle(task.test.x, n)) for n in range(1, count))]


def rotated(task: Task, count: int, seed: int) -> list[Task]:
    """Task `t` turned anticlockwise by `180 t / count` degrees."""
    require(task.train.x.ndim == 4, "a rotated stream needs images")

    def turn(x: Tensor, number: int) -> Tensor:
        return torch.cat([rotate(part, 180 * number / count, InterpolationMode.BILINEAR) for part in x.split(1024)])

    return [task, *(_changed(task, turn(task.train.x, n), turn(task.test.x, n)) for n in range(1, count))]


def _changed(task: Task, train: Tensor, test: Tensor) -> Task:
    return replace(task, train=Samples(train, task.train.y), test=Samples(test, task.test.y))
