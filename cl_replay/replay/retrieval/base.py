"""The base class of retrievals, and the default retrieval."""

from abc import abstractmethod
from typing import Annotated, Literal

from cl_replay.errors import require
from cl_replay.replay.part import Combination, Part
from cl_replay.replay.parts.access import Batch, Step
from cl_replay.settings.type_checks import PositiveInt, Range


class Retrieval(Part):
    """The base class of retrievals, which choose the kept samples that join each training step. Define `pick`.

    When a run has a retrieval, the learning recipe's `batch_size` counts only the new rows.

    Args:
        samples: The number of replayed rows in a step.
        steps: The number of steps on each new batch, each with a fresh draw of replayed rows.
        loss: With `mean`, the loss is one mean over all rows. With `sum`, new and replayed rows take separate
            forward passes, and their two losses are added.
    """

    samples, steps, loss = 10, 1, "mean"
    needs_network = True
    """Whether `pick` does more than draw at random. Such a retrieval works only in a `Classifier`."""

    def __init__(
        self,
        samples: PositiveInt = 10,
        steps: Annotated[int, Range(above=0, at_most=1000)] = 1,
        loss: Literal["mean", "sum"] = "mean",
    ) -> None:
        self.samples, self.steps, self.loss = samples, steps, loss

    @abstractmethod
    def pick(self, step: Step) -> Batch:
        """Returns the batch to replay. It is called only when there is something to replay.

        Args:
            step: The current step. Its `batch` holds the new rows, and `draw_replayable` draws kept samples.
        """

    def check_with(self, others: Combination) -> None:
        require(
            others.learning.mixing == "union",
            "model.retrieval or an online buffer decides which rows are replayed: unset model.learning.mixing",
        )


class Uniform(Retrieval):
    """Replays a uniform draw from the memory, without replacement.

    Args:
        samples: The number of replayed rows in a step.
        steps: The number of steps on each new batch, each with a fresh draw of replayed rows.
        loss: With `mean`, the loss is one mean over all rows. With `sum`, new and replayed rows take separate
            forward passes, and their two losses are added.
    """

    needs_network = False

    def pick(self, step: Step) -> Batch:
        return step.draw_replayable(self.samples)
