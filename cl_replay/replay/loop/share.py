"""A replay ratio: how many kept samples each stage replays in an epoch, and which."""

from itertools import pairwise

import torch

from cl_replay.common.seeding import generator
from cl_replay.errors import require
from cl_replay.replay.plan import Plan


def replayed_counts(plan: Plan, share: float) -> list[int]:
    """For each stage, in proportion to its memory. Together they are `share` of the rows, whatever the plan."""
    new = len(plan.sizes) - 1
    held = [sum(plan.sizes[task] for task in stage.tasks if task != new) for stage in plan.all_stages]
    if not any(held):
        return held
    budget = round(plan.sizes[new] * share / (1 - share))
    require(budget, f"memory_share {share:g} replays no sample beside {plan.sizes[new]:,} new ones: raise it")
    ends = [round(budget * sum(held[:number]) / sum(held)) for number in range(len(held) + 1)]
    return [end - start for start, end in pairwise(ends)]


class Draws:
    """An epoch has the `new` rows, and `count` of the `kept` rows after them.

    Those come in turn from reshuffles, so that all are replayed equally often.
    """

    def __init__(self, new: int, kept: int, count: int, seed: int) -> None:
        self.new, self.kept, self.count, self.seed = new, kept, count, seed
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # A loader's lasting workers must see it.
        self._drawn: tuple[int, list[int]] = -1, []

    def set_epoch(self, epoch: int) -> None:
        require(epoch >= 0, f"epochs count from 0, not from {epoch}")
        self._epoch.fill_(epoch)

    def row(self, index: int) -> int:
        if index < self.new:
            return index
        if self._drawn[0] != (epoch := int(self._epoch)):
            first, skipped = divmod(epoch * self.count, self.kept)
            turns = range(first, first + (skipped + self.count) // self.kept + 1)
            orders = [torch.randperm(self.kept, generator=generator(self.seed, "draws", turn)) for turn in turns]
            self._drawn = epoch, torch.cat(orders)[skipped : skipped + self.count].tolist()
        return self.new + self._drawn[1][index - self.new]
