"""Changes to whole batches of images: augmentation in one indexing operation, and padding."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cl_replay.common.devices import send
from cl_replay.common.limits import check_samples
from cl_replay.data import storage
from cl_replay.errors import require


def crop_and_flip(x: Tensor, rng: torch.Generator) -> Tensor:
    """Pad with zeros by an eighth of the shorter side, crop each image at random, and mirror half of them."""
    count, _, height, width = x.shape
    margin = max(1, min(height, width) // 8)
    # In NumPy, whose small operations are several times as quick.
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=rng).numpy()
    mirrored, across = torch.rand(count, 1, generator=rng).numpy() < 0.5, np.arange(width)
    rows, columns = top + np.arange(height), left + np.where(mirrored, across[::-1], across)
    return pick_pixels(functional.pad(x, [margin] * 4), torch.from_numpy(rows), torch.from_numpy(columns))


def pick_pixels(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Takes its own rows and columns from each image."""
    images = torch.arange(len(x), device=x.device).view(-1, 1, 1)
    rows, columns = send(rows, x.device).unsqueeze(2), send(columns, x.device).unsqueeze(1)
    return x.permute(0, 2, 3, 1)[images, rows, columns].permute(0, 3, 1, 2)


def pad(x: Tensor, side: int | None) -> Tensor:
    if side is None:
        return x
    require(x.ndim == 4 and max(x.shape[2:]) <= side, f"data.pad_to {side} cannot hold shape {tuple(x.shape[1:])}")
    down, across = side - x.shape[2], side - x.shape[3]
    check_samples("data.pad_to", [len(x), x.shape[1], side, side])
    margins = [across // 2, across - across // 2, down // 2, down - down // 2]
    rows = storage.chunk_rows([len(x), x.shape[1], side, side])
    return storage.collect((functional.pad(part, margins) for part in x.split(rows)), len(x))
