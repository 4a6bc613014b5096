"""`memory_share`: how many stored samples each stage replays in an epoch, and which."""

from functools import lru_cache

import torch

from cl_replay.common.seeding import generator
from cl_replay.errors import require
from cl_replay.replay.plan import Plan


class Draws:
    """Chooses the rows of each epoch of a stage: all `new` rows, followed by `count` of the `kept` rows.

    The kept rows are taken in turn from one shuffle after another, so that all are replayed equally often. A task's
    replayed rows are divided among its stages in proportion to the memory that each holds. So every plan replays
    the same number.

    Args:
        plan: The task's plan.
        number: The stage's number in the plan.
        share: The share of all rows that is replayed.
        new: How many rows the stage has of the new task.
        kept: How many it has of the old tasks.
        seed: The seed of the shuffles.
    """

    def __init__(self, plan: Plan, number: int, share: float, new: int, kept: int, seed: int) -> None:
        *old_sizes, size = plan.sizes
        budget = round(size * share / (1 - share))
        require(budget, f"memory_share {share:g} replays no sample beside {size:,} new ones: raise it")
        held = [sum(old_sizes[task] for task in stage.tasks if task < len(old_sizes)) for stage in plan.all_stages]
        start, end = (round(budget * sum(held[:stages]) / sum(held)) for stages in (number, number + 1))
        self.new, self.kept, self.count, self.seed = new, kept, end - start, seed
        if number >= len(plan.stages):  # The new task's kept samples come as often as the old ones.
            self.new, self.kept, self.count = 0, new + kept, round(self.count * (new + kept) / kept)
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # Persistent workers must see it.

    def set_epoch(self, epoch: int) -> None:
        require(epoch >= 0, f"epochs count from 0, not from {epoch}")
        self._epoch.fill_(epoch)

    def row(self, index: int) -> int:
        if index < self.new:
            return index
        turn, place = divmod(int(self._epoch) * self.count + index - self.new, self.kept)
        return self.new + int(_reshuffle(self.kept, self.seed, turn)[place])


@lru_cache
def _reshuffle(size: int, seed: int, turn: int) -> torch.Tensor:
    return torch.randperm(size, generator=generator(seed, "draws", turn))
