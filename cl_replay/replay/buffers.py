"""What is kept of old tasks. A buffer is a policy with no state; `Memory` holds what it chose."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.seeding import generator
from cl_replay.settings import Configurable


class Buffer(Configurable, ABC):
    needs_labels = True

    @abstractmethod
    def select(self, kept: list[Tensor], seen: int, labels: Tensor, rng: torch.Generator) -> list[Tensor]:
        """The positions to keep in each task's training set, the task that just ended last.

        Args:
            kept: The positions kept so far of each earlier task. What was dropped cannot come back.
            seen: How many samples the earlier tasks had in all.
            labels: The labels of the task that just ended.
            rng: The source of every random choice.
        """


class PerClass(Buffer):
    """A uniform sample of each class of each task.

    Args:
        samples: How many to keep of a class. A smaller class is kept whole.
    """

    def __init__(self, samples: int = 50) -> None:
        require(samples >= 0, f"buffer.samples must be 0 or more, not {samples}")
        self.samples = samples

    def select(self, kept: list[Tensor], seen: int, labels: Tensor, rng: torch.Generator) -> list[Tensor]:
        order = torch.randperm(len(labels), generator=rng)
        shuffled = labels[order]
        return [*kept, torch.cat([order[shuffled == label][: self.samples] for label in labels.unique()])]


class FixedCapacity(Buffer):
    """A buffer that all tasks share.

    Args:
        capacity: The most samples kept in all.
    """

    needs_labels = False

    def __init__(self, capacity: int) -> None:
        require(capacity >= 0, f"buffer.capacity must be 0 or more, not {capacity}")
        self.capacity = capacity


class Reservoir(FixedCapacity):
    """A uniform sample of everything seen, as reservoir sampling gives, drawn once at the end of a task."""

    def select(self, kept: list[Tensor], seen: int, labels: Tensor, rng: torch.Generator) -> list[Tensor]:
        winners = torch.randperm(seen + len(labels), generator=rng)[: self.capacity]
        new = winners[winners >= seen] - seen
        # The memory is a uniform sample of the earlier tasks, so any part of it can stand for their winners.
        sizes = [len(positions) for positions in kept]
        stays = torch.randperm(sum(sizes), generator=rng) < len(winners) - len(new)
        return [*(old[mask] for old, mask in zip(kept, stays.split(sizes), strict=True)), new]


class TaskBalanced(FixedCapacity):
    """An equal share for each task. Slots that a small task cannot fill go to the others, oldest first."""

    def select(self, kept: list[Tensor], seen: int, labels: Tensor, rng: torch.Generator) -> list[Tensor]:
        pools = [*kept, torch.arange(len(labels))]
        shares = even_shares([len(pool) for pool in pools], self.capacity)
        return [
            pool if share == len(pool) else pool[torch.randperm(len(pool), generator=rng)[:share]]
            for pool, share in zip(pools, shares, strict=True)
        ]


class Everything(Buffer):
    """Full rehearsal."""

    needs_labels = False

    def select(self, kept: list[Tensor], seen: int, labels: Tensor, rng: torch.Generator) -> list[Tensor]:
        return [*kept, torch.arange(len(labels))]


def even_shares(available: Sequence[int], capacity: int) -> list[int]:
    """Divide `capacity` as evenly as `available` allows, with the remainder to the earliest."""
    left = capacity
    for filled, size in enumerate(sorted(available)):
        level, remainder = divmod(left, len(available) - filled)
        if size > level:
            favoured = [task for task, have in enumerate(available) if have > level][:remainder]
            shares = [min(have, level) for have in available]
            for task in favoured:
                shares[task] += 1
            return shares
        left -= size
    return list(available)


class Memory:
    """The positions that a buffer has kept of each finished task."""

    def __init__(self, buffer: Buffer, seed: int) -> None:
        self.buffer = buffer
        self.seed = seed
        self.kept: list[Tensor] = []
        self.seen = 0

    @property
    def sizes(self) -> list[int]:
        return [len(positions) for positions in self.kept]

    def add_task(self, labels: Tensor) -> None:
        rng = generator(self.seed, "buffer", len(self.kept))
        self.kept = self.buffer.select(self.kept, self.seen, labels.cpu(), rng)
        self.seen += len(labels)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": [positions.clone() for positions in self.kept], "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = [positions.cpu() for positions in state["kept"]]
        self.seen = state["seen"]
