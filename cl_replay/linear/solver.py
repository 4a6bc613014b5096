"""Closed-form training on linear tasks. Any leading axes of the tensors are batch axes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cl_replay.errors import UsageError
from cl_replay.replay.similarity import GroundTruth, Probe


def closest_fit(x: Tensor, residuals: Tensor) -> Tensor:
    """The smallest change of weights that fits `residuals` best. Gradient descent converges to it."""
    samples, dim = x.shape[-2:]
    if samples > 0.9 * dim:  # Here x x^T is singular, or close to it.
        return torch.linalg.pinv(x) @ residuals
    return x.mT @ torch.cholesky_solve(residuals, torch.linalg.cholesky(x @ x.mT))


def ridge_fit(x: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """Returns the change `d` that minimises `|x d - residuals|^2 + ridge |d|^2`. Rows of `x` may repeat."""
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    is_real = values > values.max() * max(x.shape) * torch.finfo(x.dtype).eps
    gains = torch.where(is_real, values / (values.square() + ridge), 0)
    return right.mT @ (gains[:, None] * (left.mT @ residuals))


@dataclass
class LinearProbe(Probe):
    truth: GroundTruth | None
    weights: Tensor
    data: Callable[[int], tuple[Tensor, Tensor]]

    def gradient(self, task: int) -> Tensor:
        x, y = self.data(task)
        return x.T @ (x @ self.weights - y)

    def features(self, task: int) -> Tensor:
        return self.data(task)[0]

    def ground_truth(self) -> GroundTruth:
        if self.truth is None:
            raise UsageError("real data has no true vectors: choose another strategy or similarity")
        return self.truth
