"""From "Online Continual Learning with Maximally Interfered Retrieval"."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.parts.access import Batch, Outputs, Step
from cl_replay.replay.retrieval.base import Retrieval
from cl_replay.replay.similarity.probe import without_dropout


class MIR(Retrieval):
    """Replays the candidates whose loss the optimizer's step on the new rows would raise most.

    Args:
        samples: The replayed rows of a step.
        steps: Train on each new batch this many times, each time with other replayed rows.
        loss: One `mean` over all rows, or the `sum` of the two means, each from a forward pass of its own.
        candidates: How many to draw and choose from.
    """

    def __init__(
        self, samples: int = 10, steps: int = 1, loss: Literal["mean", "sum"] = "mean", candidates: int = 50
    ) -> None:
        super().__init__(samples, steps, loss)
        require(candidates > samples, f"MIR needs more candidates than its {samples} samples, not {candidates}")
        self.candidates = candidates

    def pick(self, step: Step) -> Batch:
        candidates = step.draw_replayable(self.candidates)
        if len(candidates.y) <= self.samples:
            return candidates
        # Dropout's noise would drown the difference between the two losses.
        with without_dropout(step.network):
            ahead = step.stepped(step.gradient(step.batch))
            with torch.no_grad():
                rise = _losses(step.outputs(candidates, ahead)) - _losses(step.outputs(candidates))
        return candidates.take(rise.topk(self.samples).indices)


def _losses(batch: Outputs) -> Tensor:
    return cross_entropy(batch.logits, batch.y, reduction="none")
