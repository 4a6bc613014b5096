"""Metrics of the accuracy matrix `R`, where `R[t][i]` is the accuracy on task `i` after task `t`.

The functions take a matrix with one row for each finished task, and return NaN where a metric is undefined.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

__all__ = [
    "AccuracyMatrix",
    "AverageAccuracy",
    "BackwardTransfer",
    "FinalBackwardTransfer",
    "Forgetting",
    "ForwardTransfer",
]


def average_accuracy(matrix: Tensor) -> Tensor:
    """The mean of `R[T][i]` over `i <= T`. Tasks weigh the same, whatever their sizes."""
    return matrix[-1, : len(matrix)].mean()


def backward_transfer(matrix: Tensor) -> Tensor:
    """The mean of `R[k][t] - R[t][t]` over all pairs `t < k`."""
    later, task = torch.tril_indices(len(matrix), len(matrix), offset=-1)
    return (matrix[later, task] - matrix[task, task]).mean()


def final_backward_transfer(matrix: Tensor) -> Tensor:
    """The mean of `R[T][t] - R[t][t]` over `t < T`."""
    return (matrix[-1, : len(matrix) - 1] - matrix.diagonal()[:-1]).mean()


def forgetting(matrix: Tensor) -> Tensor:
    """The mean over `t < T` of `max(R[k][t] for t <= k < T) - R[T][t]`."""
    drops = [matrix[task:-1, task].max() - matrix[-1, task] for task in range(len(matrix) - 1)]
    return torch.stack(drops).mean() if drops else matrix.new_tensor(torch.nan)


def forward_transfer(matrix: Tensor, untrained: Tensor) -> Tensor:
    """The mean of `R[t - 1][t] - untrained[t]` over `0 < t <= T`."""
    return (matrix.diagonal(1)[: len(matrix) - 1] - untrained[1 : len(matrix)]).mean()


class AccuracyMatrix(Metric):
    """Counts predictions into `R`. `compute` gives the rows so far, with NaN where nothing was counted."""

    full_state_update = False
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

    higher_is_better = True
    reduce = staticmethod(average_accuracy)


class BackwardTransfer(AccuracyMatrix):
    """BWT over all pairs of tasks."""

    higher_is_better = True
    reduce = staticmethod(backward_transfer)


class FinalBackwardTransfer(AccuracyMatrix):
    """BWT over the last row."""

    higher_is_better = True
    reduce = staticmethod(final_backward_transfer)


class Forgetting(AccuracyMatrix):
    """The mean drop from each old task's best accuracy."""

    higher_is_better = False
    reduce = staticmethod(forgetting)


class ForwardTransfer(AccuracyMatrix):
    """The gain on each task just before it is trained, over the `untrained` network's accuracy on it."""

    higher_is_better = True

    def __init__(self, untrained: Sequence[float], **kwargs: Any) -> None:
        super().__init__(len(untrained), **kwargs)
        self.untrained = torch.tensor(untrained, dtype=torch.float64)

    def compute(self) -> Tensor:
        return forward_transfer(super().compute(), self.untrained)
