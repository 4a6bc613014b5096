"""As torchmetrics metrics: the accuracy matrix `R`, where `R[t][i]` is the accuracy on task `i` after task `t`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from cl_replay.results.metric_table import (
    average_accuracy,
    backward_transfer,
    final_backward_transfer,
    forgetting,
    forward_transfer,
)

__all__ = [
    "AccuracyMatrix",
    "AverageAccuracy",
    "BackwardTransfer",
    "FinalBackwardTransfer",
    "Forgetting",
    "ForwardTransfer",
]


class AccuracyMatrix(Metric):
    """Counts predictions into `R`. `compute` gives the rows so far, with NaN where nothing was counted."""

    full_state_update = False
    higher_is_better = True
    correct: Tensor
    total: Tensor

    def __init__(self, num_tasks: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("correct", "total"):
            self.add_state(name, torch.zeros(num_tasks, num_tasks, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, task: int, after: int) -> None:
        """Count labels or logits `preds` for samples of `task`, made after training on task `after`."""
        labels = preds.argmax(1) if preds.is_floating_point() and preds.ndim == 2 else preds
        if labels.shape != target.shape:
            raise ValueError(f"preds of shape {tuple(preds.shape)} do not fit target's {tuple(target.shape)}")
        self.correct[after, task] += (labels == target).sum()
        self.total[after, task] += len(target)

    def compute(self) -> Tensor:
        correct, total = self.correct.cpu().double(), self.total.cpu()
        last = max(total.any(1).nonzero().flatten().tolist(), default=0)
        return self.reduce((correct / total)[: last + 1])

    @staticmethod
    def reduce(matrix: Tensor) -> Tensor:
        return matrix


class AverageAccuracy(AccuracyMatrix):
    """ACC."""

    reduce = staticmethod(average_accuracy)


class BackwardTransfer(AccuracyMatrix):
    """BWT over all pairs of tasks."""

    reduce = staticmethod(backward_transfer)


class FinalBackwardTransfer(AccuracyMatrix):
    """BWT over the last row."""

    reduce = staticmethod(final_backward_transfer)


class Forgetting(AccuracyMatrix):
    """The mean drop from each old task's best accuracy."""

    higher_is_better = False
    reduce = staticmethod(forgetting)


class ForwardTransfer(AccuracyMatrix):
    """The gain on each task just before it is trained, over the `untrained` network's accuracy on it."""

    def __init__(self, untrained: Sequence[float], **kwargs: Any) -> None:
        super().__init__(len(untrained), **kwargs)
        self.untrained = list(untrained)

    def compute(self) -> Tensor:
        return forward_transfer(super().compute(), self.untrained)
