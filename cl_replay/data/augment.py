"""Augmentation of a whole batch in one indexing operation."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(x: Tensor, rng: torch.Generator) -> Tensor:
    """Pad with zeros by an eighth of the shorter side, crop each image at random, and mirror half of them."""
    count, _, height, width = x.shape
    margin = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=rng)
    mirrored = torch.rand(count, 1, generator=rng) < 0.5
    across = torch.arange(width)
    rows = (top + torch.arange(height)).to(x.device, non_blocking=True)
    columns = (left + torch.where(mirrored, across.flip(0), across)).to(x.device, non_blocking=True)
    padded = functional.pad(x, [margin] * 4).permute(0, 2, 3, 1)
    images = torch.arange(count, device=x.device)
    return padded[images[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
