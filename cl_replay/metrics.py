"""The metrics of continual learning, as torchmetrics classes.

They are all computed from the accuracy matrix `R`, where `R[t][i]` is the accuracy on task `i` after task `t`.
"""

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
    """The accuracy matrix `R`. `compute` returns its rows so far, with NaN where nothing has been counted.

    Args:
        num_tasks: The number of tasks in the stream.
        **kwargs: Further arguments of `torchmetrics.Metric`.

    Example:
        ```python
        import torch

        from cl_replay.metrics import AccuracyMatrix

        matrix = AccuracyMatrix(num_tasks=2)
        matrix.update(torch.tensor([0, 0]), torch.tensor([0, 1]), task=0, after=0)
        print(matrix.compute())  # [[0.5, nan]]
        ```
    """

    full_state_update = False
    higher_is_better = True
    correct: Tensor
    total: Tensor

    def __init__(self, num_tasks: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("correct", "total"):
            self.add_state(name, torch.zeros(num_tasks, num_tasks, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, task: int, after: int) -> None:
        """Counts a batch of predictions in `R[after][task]`.

        Args:
            preds: The predicted labels, or logits with the shape (samples, classes).
            target: The true labels.
            task: The task that the samples belong to.
            after: The last task that the model had been trained on when it made the predictions.
        """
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
    """ACC, the mean accuracy over the tasks so far. It takes the arguments of `AccuracyMatrix`."""

    reduce = staticmethod(average_accuracy)


class BackwardTransfer(AccuracyMatrix):
    """BWT, the mean of `R[k][t] - R[t][t]` over all pairs `t < k`. It takes the arguments of `AccuracyMatrix`."""

    reduce = staticmethod(backward_transfer)


class FinalBackwardTransfer(AccuracyMatrix):
    """The mean of `R[T][t] - R[t][t]` over the old tasks. It takes the arguments of `AccuracyMatrix`."""

    reduce = staticmethod(final_backward_transfer)


class Forgetting(AccuracyMatrix):
    """The mean drop from each old task's best accuracy. It takes the arguments of `AccuracyMatrix`."""

    higher_is_better = False
    reduce = staticmethod(forgetting)


class ForwardTransfer(AccuracyMatrix):
    """FWT, the mean accuracy on each task just before it is trained, minus the untrained network's accuracy on it.

    Args:
        untrained: The untrained network's accuracy on each task.
        **kwargs: Further arguments of `torchmetrics.Metric`.
    """

    def __init__(self, untrained: Sequence[float], **kwargs: Any) -> None:
        super().__init__(len(untrained), **kwargs)
        self.untrained = list(untrained)

    def compute(self) -> Tensor:
        return forward_transfer(super().compute(), self.untrained)
