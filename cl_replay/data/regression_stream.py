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
    """What a `Regressor` needs of its data. All is float64."""

    dim: int
    ground_truth: GroundTruth | None = None

    @abstractmethod
    def draw(self, task: int, positions: Tensor, during: int, earlier_uses: int) -> tuple[Tensor, Tensor]:
        """Samples of `task` for a stage of task `during`."""

    @abstractmethod
    def errors(self, weights: Tensor, count: int) -> list[float]:
        """On each of the first `count` tasks."""

    def constant_error(self) -> float:
        """The mean error over the tasks of always predicting the mean training target, where that is known."""
        return math.inf

    def labels(self, task: int) -> Tensor:
        return torch.zeros(self.sizes[task], dtype=torch.long)


class RegressionStream(RegressionTasks):
    """Linear tasks with Gaussian inputs. Samples are drawn from the seed whenever they are needed.

    Args:
        num_tasks: How many tasks there are.
        dim: The number of weights.
        samples: The samples of every task, or of each.
        noise: The deviation of the noise on the targets.
        truths: The true vectors: EqualGaps, Orthonormal, Clustered or GivenTruths.
        stored: Replay the very samples that were trained on. The papers assume fresh draws.
        seed: For the samples. By default the run's seed.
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
        """Fresh ones are new each time that a task is used."""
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
