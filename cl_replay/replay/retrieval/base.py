"""What a retrieval is, and the plain one."""

from abc import abstractmethod
from typing import Annotated, Literal

from cl_replay.errors import require
from cl_replay.replay.part import Combination, Part
from cl_replay.replay.parts.access import Batch, Step
from cl_replay.settings.type_checks import PositiveInt, Range


class Retrieval(Part):
    """Adds replayed rows to each batch of new ones, so the learning recipe's `batch_size` counts new rows alone.

    Args:
        samples: The replayed rows of a step.
        steps: Train on each new batch this many times, each time with other replayed rows.
        loss: One `mean` over all rows, or the `sum` of the two means, each from a forward pass of its own.
    """

    samples, steps, loss = 10, 1, "mean"
    needs_network = True
    """Whether `pick` does more than draw at random, which only a `Classifier` can serve."""

    def __init__(
        self,
        samples: PositiveInt = 10,
        steps: Annotated[int, Range(above=0, at_most=1000)] = 1,
        loss: Literal["mean", "sum"] = "mean",
    ) -> None:
        self.samples, self.steps, self.loss = samples, steps, loss

    @abstractmethod
    def pick(self, step: Step) -> Batch:
        """`step.batch` holds the new rows, and `step.replayable` is above 0."""

    def check_with(self, others: Combination) -> None:
        require(
            others.learning.mixing == "union",
            "model.retrieval or an online buffer decides which rows are replayed: unset model.learning.mixing",
        )


class Uniform(Retrieval):
    """A uniform draw without replacement."""

    needs_network = False

    def pick(self, step: Step) -> Batch:
        return step.draw_replayable(self.samples)
