"""What objectives, updates and readouts have in common."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cl_replay.replay.access import Tensors, View
from cl_replay.replay.plan import Strategy
from cl_replay.replay.recipe import Recipe
from cl_replay.settings import Configurable


@dataclass
class Combination:
    """The choices that a part is used with."""

    strategy: Strategy
    freeze_backbone: bool
    reestimate_batch_norm: bool
    learning: Recipe
    retrieval: Any = None
    is_online: bool = False
    """Whether the buffer is."""
    classes: Sequence[int] = ()
    """How many each task has. Empty until the data has been read."""
    opens_all: bool = False
    """Whether a shared head uses all of its outputs from the start. False until then."""


class Part(Configurable, ABC):
    """Holds its settings and nothing else. What it must remember goes into columns, or into `view.state`."""

    needs_features = False
    """Whether to refuse a model whose features we cannot find."""
    is_plain_at_first = False
    """Whether, with nothing learned and an empty memory, it trains exactly as plain cross-entropy does."""

    def check(self, scenario: str) -> None:
        """Refuse a scenario in which this part means nothing."""

    def check_with(self, others: Combination) -> None:
        """Refuse other choices beside which this part means nothing. Called again once the data is known."""

    def notes(self, others: Combination) -> list[str]:
        """What a reader of the results should be told."""
        return []

    def before_task(self, view: View) -> Tensors:
        """Columns for the memory and the new task's samples. They last until the task ends."""
        return {}

    def on_store(self, view: View) -> Tensors:
        """Columns for the samples that have just entered the memory. They last as long as their samples."""
        return {}
