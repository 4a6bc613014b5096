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
    """Replays the samples whose loss would rise most if the optimizer stepped on the new rows alone.

    Args:
        samples: The number of replayed rows in a step.
        steps: The number of steps on each new batch, each with a fresh draw of replayed rows.
        loss: With `mean`, the loss is one mean over all rows. With `sum`, new and replayed rows take separate
            forward passes, and their two losses are added.
        candidates: How many samples are drawn uniformly to choose from. It must be more than `samples`.

    Example:
        ```python
        from cl_replay.replay import MIR, OnlineReservoir
        from cl_replay.training import Classifier

        model = Classifier(buffer=OnlineReservoir(500), retrieval=MIR(samples=10, candidates=50))
        ```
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
