"""The memory of "GDumb: A Simple Approach that Questions Our Progress in Continual Learning"."""

from collections import defaultdict
from typing import Annotated

import torch
from torch import Tensor

from cl_replay.replay.buffers.base import FixedCapacity, Offer, even_shares
from cl_replay.settings.type_checks import Count, Range


class ClassBalanced(FixedCapacity):
    """Keeps equally many random samples of each class.

    If a class appears in several tasks, its share is divided evenly among them.

    Args:
        capacity: The largest number of samples to keep in all. Room that a small class cannot fill goes to the
            others.
        per_class: The largest number of samples to keep of one class, even if there is room for more.
    """

    needs_labels = True

    def __init__(self, capacity: Count = 2000, per_class: Annotated[int | None, Range(at_least=0)] = None) -> None:
        super().__init__(capacity)
        self.per_class = per_class

    def choose(self, offer: Offer) -> list[Tensor]:
        groups: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for task in range(offer.task + 1):
            labels = offer.labels(task)
            for label in labels.unique().tolist():
                groups[label][task] = (labels == label).nonzero().flatten()
        available = [sum(map(len, by_task.values())) for by_task in groups.values()]
        if self.per_class is not None:
            available = [min(count, self.per_class) for count in available]
        chosen = [[torch.empty(0, dtype=torch.long)] for _ in range(offer.task + 1)]
        new = []
        for by_task, share in zip(groups.values(), even_shares(available, self.capacity), strict=True):
            counts = even_shares([len(rows) for rows in by_task.values()], share)
            for (task, rows), count in zip(by_task.items(), counts, strict=True):
                if task == offer.task:
                    new.append((rows, count))
                else:
                    chosen[task].append(offer.kept[task][rows[:count]])  # They were stored best first.
        chosen[offer.task] += self.pick(offer, new)
        return [torch.cat(parts) for parts in chosen]

    def pick(self, offer: Offer, classes: list[tuple[Tensor, int]]) -> list[Tensor]:
        """Chooses the samples to keep of the new task's classes.

        Args:
            offer: The samples on offer.
            classes: For each class, the positions of its samples and the number to keep.

        Returns:
            For each class, the chosen positions. The best come first, since the last are dropped first.
        """
        return [rows[torch.randperm(len(rows), generator=offer.generator)[:count]] for rows, count in classes]
