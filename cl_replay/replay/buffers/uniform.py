"""Buffers that keep a uniform sample: of each class, of each task, or of the whole stream."""

import torch
from torch import Tensor

from cl_replay.replay.buffers.base import Buffer, FixedCapacity, Offer, even_shares
from cl_replay.settings.type_checks import Count


class PerClass(Buffer):
    """A uniform sample of each class of each task.

    Args:
        samples: How many to keep of a class. A smaller class is kept whole.
    """

    def __init__(self, samples: Count = 50) -> None:
        self.samples = samples

    def choose(self, offer: Offer) -> list[Tensor]:
        labels = offer.labels(offer.task)
        order = torch.randperm(len(labels), generator=offer.generator)
        shuffled = labels[order]
        return [*offer.kept, torch.cat([order[shuffled == label][: self.samples] for label in labels.unique()])]


class Reservoir(FixedCapacity):
    """A uniform sample of everything seen, as reservoir sampling gives, drawn once at the end of a task."""

    def choose(self, offer: Offer) -> list[Tensor]:
        kept, seen, rng = offer.kept, offer.seen, offer.generator
        winners = torch.randperm(seen + len(offer.labels(offer.task)), generator=rng)[: self.capacity]
        new = winners[winners >= seen] - seen
        # The memory is a uniform sample of the earlier tasks, so any part of it can stand for their winners.
        sizes = [len(positions) for positions in kept]
        stays = torch.randperm(sum(sizes), generator=rng) < len(winners) - len(new)
        return [*(old[mask] for old, mask in zip(kept, stays.split(sizes), strict=True)), new]


class TaskBalanced(FixedCapacity):
    """An equal share for each task. Slots that a small task cannot fill go to the others, oldest first."""

    def choose(self, offer: Offer) -> list[Tensor]:
        pools = [*offer.kept, torch.arange(len(offer.labels(offer.task)))]
        shares = even_shares([len(pool) for pool in pools], self.capacity)
        return [
            pool if share == len(pool) else pool[torch.randperm(len(pool), generator=offer.generator)[:share]]
            for pool, share in zip(pools, shares, strict=True)
        ]


class Everything(Buffer):
    """Full rehearsal."""

    needs_labels = False

    def choose(self, offer: Offer) -> list[Tensor]:
        return [*offer.kept, torch.arange(len(offer.labels(offer.task)))]
