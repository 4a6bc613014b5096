"""Student's intervals and tests, Holm's correction, and how many seeds a question needs."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from scipy.special import nctdtr, stdtr, stdtrit

LEVEL, POWER = 0.05, 0.8
MOST_SEEDS = 100_000
ROUNDING = 1e-6
"""Values that differ by less than this share of their size are equal. They may have been counted in float32."""


@dataclass
class Estimate:
    """The mean of some values, with its uncertainty. A field is NaN if there are too few values to estimate it."""

    values: Sequence[float]
    mean: float = math.nan
    deviation: float = math.nan
    margin: float = math.nan
    """Half the width of the mean's 95% interval."""
    p: float = math.nan
    """The p-value of the two-sided t-test that the mean is 0. It is NaN if all values are equal."""
    adjusted_p: float = math.nan
    """The p-value after Holm's correction, which `holm` fills in."""

    @classmethod
    def of(cls, values: Sequence[float], scale: float = 0.0) -> "Estimate":
        """Estimates the mean of `values`. A mean or a deviation that is within rounding error of 0 becomes 0.

        If the values are differences, `scale` is the size of the subtracted numbers, which decides the rounding
        error.
        """
        count = len(values)
        if count < 2:
            return cls(values, values[0] if values else math.nan)
        mean, deviation = float(np.mean(values)), float(np.std(values, ddof=1))
        noise = ROUNDING * np.fmax(scale, abs(mean))
        mean, deviation = (0.0 if abs(x) < noise else x for x in (mean, deviation))
        error = deviation / math.sqrt(count)
        p = 2 * stdtr(count - 1, -abs(mean) / error) if error else math.nan
        return cls(values, mean, deviation, stdtrit(count - 1, 1 - LEVEL / 2) * error, p)

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin


def holm(tests: Iterable[Estimate]) -> None:
    """Sets each test's `adjusted_p` by Holm's method. Tests whose p-value is NaN are not counted.

    The method is from "A Simple Sequentially Rejective Multiple Test Procedure".
    """
    ranked, largest = sorted((test for test in tests if not math.isnan(test.p)), key=attrgetter("p")), 0.0
    for rank, test in enumerate(ranked):
        largest = test.adjusted_p = max(largest, min(1.0, (len(ranked) - rank) * test.p))


def seeds_needed(difference: float, deviation: float) -> int | None:
    """The fewest seeds with which a paired t-test at `LEVEL` detects a true `difference` with probability `POWER`.

    `deviation` is the standard deviation of the paired differences. The result is None if it exceeds `MOST_SEEDS`.
    """

    def is_enough(count: int) -> bool:
        shift, critical = abs(difference) / deviation * math.sqrt(count), stdtrit(count - 1, 1 - LEVEL / 2)
        # SciPy gives NaN for a tail that is too thin to work out.
        below, far_below = np.nan_to_num(nctdtr(count - 1, shift, [critical, -critical]))
        return bool(1 - below + far_below >= POWER)

    count = 2 + bisect_left(range(2, MOST_SEEDS + 1), True, key=is_enough)
    return count if count <= MOST_SEEDS else None
