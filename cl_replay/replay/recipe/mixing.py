"""How one epoch draws batches from new data and memory.

Rows `0 .. new - 1` are the new samples and the next `memory` rows are the replayed ones.
"""

import math

import torch
from torch import Tensor


def shuffled(new: int, memory: int, batch_size: int, rng: torch.Generator, repeats: int) -> list[Tensor]:
    """Every new row once, and every row of the memory `repeats` times."""
    rows = torch.cat([torch.arange(new), torch.arange(new, new + memory).repeat(repeats)])
    return _cut(rows[torch.randperm(len(rows), generator=rng)], batch_size)


def share(new: int, memory: int, batch_size: int, rng: torch.Generator, fraction: float) -> list[Tensor]:
    """Every new row once, with `fraction` of each batch taken in turn from reshuffles of the memory."""
    slots = min(max(1, round(batch_size * fraction)), batch_size - 1)
    parts = _cut(torch.randperm(new, generator=rng), batch_size - slots)
    counts = [math.ceil(len(part) * slots / (batch_size - slots)) for part in parts]
    passes = [torch.randperm(memory, generator=rng) for _ in range(math.ceil(sum(counts) / memory))]
    replayed = (new + torch.cat(passes)[: sum(counts)]).split(counts)
    return [torch.cat(pair) for pair in zip(parts, replayed, strict=True)]


def _cut(rows: Tensor, batch_size: int) -> list[Tensor]:
    batches = list(rows.split(batch_size))
    # A few leftover samples would get a whole step and their own BatchNorm statistics. That upsets
    # training, and would strike one strategy and spare another by the accident of their sizes.
    if len(batches) > 1 and 2 * len(batches[-1]) < batch_size:
        batches[-2:] = torch.cat(batches[-2:]).tensor_split(2)
    return batches
