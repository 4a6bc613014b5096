"""Changes to whole batches of images: the default augmentation, and padding."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from cl_replay.common.limits import check_samples
from cl_replay.data import storage
from cl_replay.data.batched_transforms import apply_batched
from cl_replay.errors import require


def crop_and_flip(x: Tensor, rng: torch.Generator) -> Tensor:
    """Pads each image with zeros by an eighth of its shorter side, crops it at random, and may mirror it."""
    size = x.shape[2:]
    return apply_batched([v2.RandomCrop(size, max(1, min(size) // 8)), v2.RandomHorizontalFlip()], x, rng)


def pad(x: Tensor, side: int | None) -> Tensor:
    """Centres each image on a square of zeros with this `side`. With None, the images stay as they are."""
    if side is None:
        return x
    require(x.ndim == 4 and max(x.shape[2:]) <= side, f"data.pad_to {side} cannot hold shape {tuple(x.shape[1:])}")
    down, across = side - x.shape[2], side - x.shape[3]
    check_samples("data.pad_to", [len(x), x.shape[1], side, side])
    margins = [across // 2, across - across // 2, down // 2, down - down // 2]
    rows = storage.chunk_rows([len(x), x.shape[1], side, side])
    return storage.collect((functional.pad(part, margins) for part in x.split(rows)), len(x))
