"""The order in which old tasks are reviewed."""

from abc import ABC, abstractmethod

import torch

from cl_replay.replay.plan import Context
from cl_replay.replay.similarity import Similarity
from cl_replay.settings.description import Configurable


class ReviewOrder(Configurable, ABC):
    @abstractmethod
    def arrange(self, tasks: list[int], context: Context) -> list[int]: ...

    def similarities(self) -> list[Similarity | None]:
        """As `Strategy.similarities`."""
        return []


class OldestFirst(ReviewOrder):
    """The papers' order."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return sorted(tasks)


class NewestFirst(ReviewOrder):
    """The most recent task first."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return sorted(tasks, reverse=True)


class RandomOrder(ReviewOrder):
    """A new seeded shuffle at each task."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return [tasks[i] for i in torch.randperm(len(tasks), generator=context.generator).tolist()]


class LeastSimilarFirst(ReviewOrder):
    """By rising similarity to the new task; by default, with the measure that `Hybrid` would choose."""

    def __init__(self, similarity: Similarity | None = None) -> None:
        self.similarity = similarity

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        if not tasks:
            return []
        return sorted(tasks, key=context.scores(self.similarity or context.default_similarity()).__getitem__)

    def similarities(self) -> list[Similarity | None]:
        return [self.similarity]
