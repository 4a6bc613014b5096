"""The tasks' true vectors. A gap is a squared distance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cl_replay.common.limits import MAX_MAGNITUDE
from cl_replay.errors import UsageError, require, require_tasks
from cl_replay.settings.description import Configurable


class Truths(Configurable, ABC):
    """The base class of ways to choose the tasks' true vectors. Define `vectors`."""

    @abstractmethod
    def vectors(self, tasks: int, dim: int) -> np.ndarray:
        """Returns the true vectors, with a row for each task. Trailing columns of zeros may be left out.

        Args:
            tasks: The number of tasks.
            dim: The number of weights.
        """


class EqualGaps(Truths):
    """Unit vectors that are all equally far apart.

    Args:
        gap: The squared distance between any two.
    """

    def __init__(self, gap: float = 1.0) -> None:
        self.gap = gap

    def vectors(self, tasks: int, dim: int) -> np.ndarray:
        return _on_unit_sphere(np.full((tasks, tasks), float(self.gap)), dim)


class Orthonormal(Truths):
    """Unit vectors at right angles, so every gap is 2."""

    def vectors(self, tasks: int, dim: int) -> np.ndarray:
        return EqualGaps(2.0).vectors(tasks, dim)


class Clustered(Truths):
    """Unit vectors that form one cluster, apart from some outliers.

    Args:
        outliers: The tasks that lie outside the cluster.
        gap: The squared distance between two tasks of the cluster.
        outlier_gap: The squared distance between an outlier and any other task.
    """

    def __init__(self, outliers: Sequence[int] = (1,), gap: float = 0.1, outlier_gap: float = 2.0) -> None:
        self.outliers = list(outliers)
        self.gap = gap
        self.outlier_gap = outlier_gap

    def vectors(self, tasks: int, dim: int) -> np.ndarray:
        require_tasks("truths.outliers", self.outliers, tasks)
        gaps = np.full((tasks, tasks), float(self.gap))
        gaps[self.outliers, :] = gaps[:, self.outliers] = self.outlier_gap
        return _on_unit_sphere(gaps, dim)


class GivenTruths(Truths):
    """Your own vectors.

    Args:
        array: A row for each task, or the path of an .npy file that holds them.
    """

    def __init__(self, array: Any) -> None:
        try:
            if isinstance(array, str | Path):
                array = np.load(Path(array).expanduser(), allow_pickle=False)
            self.array = np.array(array, dtype=np.float64)
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UsageError(f"cannot read the true vectors: {error}") from error
        require(self.array.ndim == 2, f"true vectors need a row for each task, not shape {self.array.shape}")
        require(
            (abs(self.array) <= MAX_MAGNITUDE).all(), f"the true vectors hold NaN, or values over {MAX_MAGNITUDE:g}"
        )

    def vectors(self, tasks: int, dim: int) -> np.ndarray:
        require(
            self.array.shape == (tasks, dim),
            f"the true vectors have shape {self.array.shape}, but there are {tasks} tasks in {dim} dimensions",
        )
        return self.array


def largest_gap(tasks: int) -> float:
    """Returns the largest gap that this many unit vectors can all have, which is that of a regular simplex."""
    return 2 * tasks / (tasks - 1) if tasks > 1 else math.inf


def _on_unit_sphere(gaps: np.ndarray, dim: int) -> np.ndarray:
    tasks = len(gaps)
    require(dim >= tasks, f"these {tasks} true vectors need a dim of at least {tasks}, not {dim}")
    products = 1 - gaps / 2
    np.fill_diagonal(products, 1)
    problem = f"no {tasks} unit vectors have these gaps: equal ones run from 0 to 2T/(T-1) = {largest_gap(tasks):g}"
    require(np.isfinite(products).all(), problem)
    values, directions = np.linalg.eigh(products)
    require(values[0] > -1e-9, problem)
    # The symmetric root, which does not depend on the signs that eigh happens to choose.
    return (directions * np.sqrt(np.where(values > 1e-12, values, 0))) @ directions.T
