"""Hybrid replay, from "Replay Concurrently or Sequentially?", and its control."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from cl_replay.errors import require, require_tasks
from cl_replay.replay.orders import OldestFirst, RandomOrder, ReviewOrder
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import Similarity
from cl_replay.settings.type_checks import Range


class Hybrid(Strategy):
    """Trains on the new task together with the similar old tasks, and then reviews each dissimilar task alone.

    Args:
        similarity: The measure that scores old tasks against the new one. By default it is TextureDistance for a
            convolutional network, and GradientCosine for any other model.
        threshold: A task that scores below this is dissimilar. By default it is the measure's own threshold.
        max_reviews: Review at most this many tasks, the least similar ones. The others join the new data.
        order: The order of the reviews.
        at_tasks: Review only when these tasks arrive, and use concurrent replay for all others.
        reviews: When the reviews take place. The default is `last`. With `first`, training does not end on a
            dissimilar task. `never` is a control that leaves the dissimilar tasks out.

    Example:
        ```python
        from cl_replay import Hybrid
        from cl_replay.replay import GradientCosine
        from cl_replay.training import Classifier

        model = Classifier(replay=Hybrid(GradientCosine(), threshold=0.0, max_reviews=1))
        ```
    """

    reviews: str | None = None

    def __init__(
        self,
        similarity: Similarity | None = None,
        threshold: float | None = None,
        max_reviews: Annotated[int | None, Range(at_least=0)] = None,
        order: ReviewOrder = OldestFirst(),
        at_tasks: Sequence[int] | None = None,
        reviews: Literal["last", "first", "never"] | None = None,
    ) -> None:
        require(threshold is None or not math.isnan(threshold), "threshold must be a number, not NaN")
        self.similarity = similarity
        self.threshold = threshold
        self.max_reviews = max_reviews
        self.order = order
        self.at_tasks = at_tasks
        self.reviews = reviews

    def plan(self, context: Context) -> Plan:
        if self.at_tasks is not None and context.task not in self.at_tasks:
            return Plan([[context.task, *context.old]], f"concurrent, except at tasks {list(self.at_tasks)}")
        similarity = self.similarity or context.default_similarity()
        threshold = similarity.default_threshold if self.threshold is None else self.threshold
        scores = self._scores(similarity, context)
        below = sorted((task for task in scores if scores[task] < threshold), key=scores.__getitem__)
        reviewed = below[: self.max_reviews]
        together = [task for task in context.old if task not in reviewed]
        reviews = [[task] for task in self.order.arrange(reviewed, context)]
        reason = f"{len(below)} of {len(scores)} old tasks scored below {threshold:g}"
        if len(reviewed) < len(below):
            reason += f", and max_reviews is {self.max_reviews}"
        learning = [context.task, *together]
        if self.reviews == "never":
            return Plan([learning], f"{reason}; reviews are left out")
        return Plan([*reviews, learning] if self.reviews == "first" else [learning, *reviews], reason)

    def check(self, num_tasks: int) -> None:
        require_tasks("replay.at_tasks", self.at_tasks or (), num_tasks)
        super().check(num_tasks)

    def similarities(self) -> list[Similarity | None]:
        return [self.similarity, *self.order.similarities()]

    def notes(self, plans: Sequence[Plan]) -> list[str]:
        if self.reviews == "never" or any(len(plan.stages) > 1 for plan in plans):
            return []
        return ["Hybrid never reviewed a task, so this run is the same as concurrent replay."]

    def _scores(self, similarity: Similarity, context: Context) -> dict[int, float]:
        return context.scores(similarity)


class RandomSplit(Hybrid):
    """A control for `Hybrid`, which reviews the same number of tasks but picks them at random.

    It takes the same arguments as `Hybrid`.
    """

    def plan(self, context: Context) -> Plan:
        plan = super().plan(context)
        return Plan(plan.stages, f"{plan.reason}; chance picks which are reviewed")

    def _scores(self, similarity: Similarity, context: Context) -> dict[int, float]:
        scores = context.scores(similarity).values()
        return dict(zip(RandomOrder().arrange(context.old, context), scores, strict=True))
