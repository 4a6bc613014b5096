"""Student's intervals and tests, Holm's correction, and how many seeds a question needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import nctdtr, stdtr, stdtrit

LEVEL, POWER = 0.05, 0.8
MOST_SEEDS = 100_000
ROUNDING = 1e-6
"""Values that differ by less than this share of their size are equal. They may have been counted in float32."""


@dataclass
class Estimate:
    """`deviation` and the 95% interval of the mean are NaN for fewer than two values."""

    count: int
    mean: float
    deviation: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], scale: float = 0.0) -> "Estimate":
        """For differences, `scale` is the size of what was subtracted, whose rounding they inherit."""
        count = len(values)
        mean = float(np.mean(values)) if count else math.nan
        if count < 2:
            return cls(count, mean, math.nan, math.nan, math.nan)
        deviation = float(np.std(values, ddof=1))
        noise = ROUNDING * max(scale, abs(mean))
        mean, deviation = (0.0 if abs(x) < noise else x for x in (mean, deviation))
        margin = float(stdtrit(count - 1, 0.975)) * deviation / math.sqrt(count)
        return cls(count, mean, deviation, mean - margin, mean + margin)

    @property
    def p(self) -> float:
        """The p-value of the two-sided t-test of a mean of 0. NaN without a spread to test against."""
        if not self.deviation > 0:
            return math.nan
        return float(2 * stdtr(self.count - 1, -abs(self.mean) * math.sqrt(self.count) / self.deviation))


def holm(p_values: Sequence[float]) -> list[float]:
    """From "A Simple Sequentially Rejective Multiple Test Procedure". A NaN is no test, and stays NaN."""
    adjusted, largest = [math.nan] * len(p_values), 0.0
    order = sorted((p, place) for place, p in enumerate(p_values) if not math.isnan(p))
    for rank, (p, place) in enumerate(order):
        largest = adjusted[place] = max(largest, min(1.0, (len(order) - rank) * p))
    return adjusted


def seeds_needed(difference: float, deviation: float) -> int | None:
    """The fewest pairs with which the two-sided t-test at `LEVEL` finds a true `difference` with chance `POWER`.

    `deviation` is that of the paired differences. None if it takes more than `MOST_SEEDS`.
    """

    def is_enough(count: int) -> bool:
        shift, critical = abs(difference) / deviation * math.sqrt(count), stdtrit(count - 1, 1 - LEVEL / 2)
        # SciPy gives NaN for a tail that is too thin to work out.
        below, far_below = np.nan_to_num(nctdtr(count - 1, shift, [critical, -critical]))
        return bool(1 - below + far_below >= POWER)

    count = 2 + bisect_left(range(2, MOST_SEEDS + 1), True, key=is_enough)
    return count if count <= MOST_SEEDS else None
