"""Buffers that keep a uniform sample: of each class, of each task, or of the whole stream."""

import torch
from torch import Tensor

from cl_replay.replay.buffers.base import Buffer, FixedCapacity, Offer, even_shares
from cl_replay.settings.type_checks import Count


class PerClass(Buffer):
    """Keeps a fixed number of random samples of each class of each task, so the memory grows with every task.

    Args:
        samples: How many samples to keep of each class. A class that has fewer is kept whole.

    Example:
        ```python
        from cl_replay.replay import PerClass
        from cl_replay.training import Classifier

        model = Classifier(buffer=PerClass(samples=20))
        ```
    """

    def __init__(self, samples: Count = 50) -> None:
        self.samples = samples

    def choose(self, offer: Offer) -> list[Tensor]:
        labels = offer.labels(offer.task)
        order = torch.randperm(len(labels), generator=offer.generator)
        shuffled = labels[order]
        return [*offer.kept, torch.cat([order[shuffled == label][: self.samples] for label in labels.unique()])]


class Reservoir(FixedCapacity):
    """Keeps a uniform sample of everything seen so far, which is updated at the end of each task.

    Args:
        capacity: The largest number of samples to keep in all.
    """

    def choose(self, offer: Offer) -> list[Tensor]:
        kept, seen, rng = offer.kept, offer.seen, offer.generator
        winners = torch.randperm(seen + len(offer.labels(offer.task)), generator=rng)[: self.capacity]
        new = winners[winners >= seen] - seen
        # The memory is a uniform sample of the earlier tasks, so any part of it can stand for their winners.
        sizes = [len(positions) for positions in kept]
        stays = torch.randperm(sum(sizes), generator=rng) < len(winners) - len(new)
        return [*(old[mask] for old, mask in zip(kept, stays.split(sizes), strict=True)), new]


class TaskBalanced(FixedCapacity):
    """Keeps equally many random samples of each task.

    Args:
        capacity: The largest number of samples to keep in all. Room that a small task cannot fill goes to the
            others, oldest first.
    """

    def choose(self, offer: Offer) -> list[Tensor]:
        pools = [*offer.kept, torch.arange(len(offer.labels(offer.task)))]
        shares = even_shares([len(pool) for pool in pools], self.capacity)
        return [
            pool if share == len(pool) else pool[torch.randperm(len(pool), generator=offer.generator)[:share]]
            for pool, share in zip(pools, shares, strict=True)
        ]


class Everything(Buffer):
    """Keeps every sample, which is called full rehearsal."""

    needs_labels = False

    def choose(self, offer: Offer) -> list[Tensor]:
        return [*offer.kept, torch.arange(len(offer.labels(offer.task)))]
