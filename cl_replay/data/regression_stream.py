"""The data module for linear regression."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.data.stream import Stream, fingerprint
from cl_replay.linear import EqualGaps, Problem, Truths
from cl_replay.replay.similarity import GroundTruth


class RegressionTasks(Stream):
    """The base class of the data modules that a `Regressor` takes. All of their tensors are float64."""

    dim: int
    ground_truth: GroundTruth | None = None

    @abstractmethod
    def draw(self, task: int, positions: Tensor, during: int, earlier_uses: int) -> tuple[Tensor, Tensor]:
        """Returns the inputs and the targets of some samples, for one stage of training.

        Args:
            task: The task that the samples belong to.
            positions: Their positions in that task's training set.
            during: The task that is being learned.
            earlier_uses: How often samples of `task` have already been drawn while learning it.
        """

    @abstractmethod
    def errors(self, weights: Tensor, count: int) -> list[float]:
        """Returns the error of a linear model with these `weights` on each of the first `count` tasks."""

    def constant_error(self) -> float:
        """Returns the mean error of always predicting the mean training target, or infinity if that is unknown."""
        return math.inf

    def labels(self, task: int) -> Tensor:
        return torch.zeros(self.sizes[task], dtype=torch.long)


class RegressionStream(RegressionTasks):
    """A stream of synthetic linear regression tasks for a `Regressor`, as the theory assumes them.

    Each task has a true weight vector. Inputs are standard Gaussian, and a target is the input times that vector,
    plus noise. No sample is stored: each is drawn from the seed when it is needed.

    Args:
        num_tasks: The number of tasks.
        dim: The number of features, which is also the number of weights.
        samples: The number of training samples in every task, or a list with a number for each task.
        noise: The standard deviation of the noise on the targets.
        truths: How the tasks' true vectors are chosen: `EqualGaps`, `Orthonormal`, `Clustered` or `GivenTruths`.
        stored: Whether to replay the same samples that were trained on. By default replayed samples are drawn
            afresh, as the papers assume.
        seed: Seeds the samples. By default it is the run's seed.

    Example:
        ```python
        from cl_replay.data import RegressionStream

        stream = RegressionStream(num_tasks=3, dim=100, samples=20, noise=0.1)
        print(stream.sizes)  # [20, 20, 20]
        ```
    """

    def __init__(
        self,
        num_tasks: int = 5,
        dim: int = 500,
        samples: int | list[int] = 24,
        noise: float = 0.0,
        truths: Truths = EqualGaps(),
        stored: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self.problem = Problem(num_tasks, dim, samples, noise, truths, stored)
        self.sizes, self.dim, self.ground_truth = self.problem.sizes, dim, self.problem.ground_truth
        self.sample_bytes = dim * torch.float64.itemsize
        self.truths = torch.from_numpy(self.problem.full_vectors())
        self.fingerprint = fingerprint([self.truths.float().round(decimals=5) + 0.0])

    def draw(self, task: int, positions: Tensor, during: int, earlier_uses: int) -> tuple[Tensor, Tensor]:
        """Returns new samples each time that a task is used, unless `stored` is set."""
        if self.problem.stored:
            during, earlier_uses = task, 0
        rng = generator(self.seed, "samples", task, during, earlier_uses)
        values = torch.randn(self.sizes[task], self.dim + 1, generator=rng, dtype=torch.float64)[positions]
        x, noise = values[:, :-1], values[:, -1]
        return x, x @ self.truths[task] + self.problem.noise * noise

    def errors(self, weights: Tensor, count: int) -> list[float]:
        return (weights - self.truths[:count]).square().sum(1).tolist()

    def facts(self) -> dict[str, Any]:
        return {
            "replayed_samples": "stored" if self.problem.stored else "fresh",
            "source_fingerprint": self.content_id(),
        }
