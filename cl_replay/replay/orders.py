"""The order in which old tasks are reviewed."""

from abc import ABC, abstractmethod

import torch

from cl_replay.replay.plan import Context
from cl_replay.replay.similarity import Similarity
from cl_replay.settings.description import Configurable


class ReviewOrder(Configurable, ABC):
    """The base class of review orders, which `Sequential` and `Hybrid` take as `order`. Define `arrange`."""

    @abstractmethod
    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        """Returns the tasks in the order in which they are to be reviewed.

        Args:
            tasks: The old tasks that will be reviewed.
            context: What the strategy knows about the run, including a generator and similarity scores.
        """

    def similarities(self) -> list[Similarity | None]:
        """Lists the measures that this order uses, so that they can be checked before training."""
        return []


class OldestFirst(ReviewOrder):
    """Reviews the oldest task first, as the papers do."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return sorted(tasks)


class NewestFirst(ReviewOrder):
    """Reviews the most recent task first."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return sorted(tasks, reverse=True)


class RandomOrder(ReviewOrder):
    """Reviews the tasks in a random order, which is drawn again for each new task."""

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        return [tasks[i] for i in torch.randperm(len(tasks), generator=context.generator).tolist()]


class LeastSimilarFirst(ReviewOrder):
    """Reviews first the task that is least like the new one.

    Args:
        similarity: The measure that scores the tasks. By default it is the one that `Hybrid` would choose.
    """

    def __init__(self, similarity: Similarity | None = None) -> None:
        self.similarity = similarity

    def arrange(self, tasks: list[int], context: Context) -> list[int]:
        if not tasks:
            return []
        return sorted(tasks, key=context.scores(self.similarity or context.default_similarity()).__getitem__)

    def similarities(self) -> list[Similarity | None]:
        return [self.similarity]
