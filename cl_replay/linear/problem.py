"""A stream of linear tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cl_replay.common.limits import MAX_MAGNITUDE, MAX_SAMPLES, MAX_TASKS
from cl_replay.errors import require
from cl_replay.linear.truths import EqualGaps, Truths
from cl_replay.replay.similarity import GroundTruth

MAX_DRAWN = 2**29
"""Numbers that one run's samples may take: 4 GiB."""


@dataclass(frozen=True)
class Problem:
    """A stream of linear regression tasks.

    A sample of task `t` has the input `x ~ N(0, I)` and the target `y = x . w_t + N(0, noise^2)`. The model's
    weights start at 0.

    Args:
        tasks: The number of tasks.
        dim: The number of weights.
        samples: The number of samples in every task, or a list with the number in each.
        noise: The standard deviation of the noise on `y`.
        truths: The tasks' true vectors `w_t`.
        stored: Whether to replay the same samples that were trained on. The papers assume fresh draws.

    Example:
        ```python
        from cl_replay.linear import EqualGaps, Problem

        problem = Problem(tasks=5, dim=500, samples=24, truths=EqualGaps(1.5))
        ```
    """

    tasks: int = 5
    dim: int = 500
    samples: int | Sequence[int] = 24
    noise: float = 0.0
    truths: Truths = field(default_factory=EqualGaps)
    stored: bool = False

    def __post_init__(self) -> None:
        require(0 < self.tasks <= MAX_TASKS, f"tasks must be from 1 to {MAX_TASKS}, not {self.tasks}")
        require(0 <= self.noise <= MAX_MAGNITUDE, f"noise runs from 0 to {MAX_MAGNITUDE:g}, not {self.noise}")
        require(len(self.sizes) == self.tasks, f"samples lists {len(self.sizes)} sizes for {self.tasks} tasks")
        require(min(self.sizes) > 0, f"samples must be above 0, not {self.samples}")
        require(sum(self.sizes) <= MAX_SAMPLES, f"there may be at most {MAX_SAMPLES:,} samples in all")
        self.vectors  # noqa: B018 (refuses impossible gaps now)

    @property
    def sizes(self) -> list[int]:
        samples = np.array(self.samples)
        return (samples if samples.ndim else np.full(self.tasks, samples)).tolist()

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.truths.vectors(self.tasks, self.dim)

    @cached_property
    def ground_truth(self) -> GroundTruth:
        return GroundTruth.of(self.vectors, self.dim, self.noise)

    def full_vectors(self) -> np.ndarray:
        """The true vectors with all `dim` columns, for drawing samples."""
        require(
            sum(self.sizes) * self.dim <= MAX_DRAWN,
            f"samples x tasks x dim may be at most {MAX_DRAWN:,} to draw data; exact theory has no such limit",
        )
        return np.pad(self.vectors, [(0, 0), (0, self.dim - self.vectors.shape[1])])
