"""A number is checked against the range in its annotation."""

import math

import numpy as np
import pytest

from cl_replay.errors import UsageError
from cl_replay.replay import CLSER, EWC, LUCIR, BiC, ClassBalanced, Recipe, Reservoir, Uniform, WeightAverage


@pytest.mark.parametrize(
    ("kind", "name", "accepted", "refused"),
    [
        (Reservoir, "capacity", [0, np.int64(3)], [-1, np.int64(-1), None, 0.5]),
        (ClassBalanced, "per_class", [None, 0], [-1]),
        (Uniform, "steps", [1, 1000], [0, 1001]),
        (WeightAverage, "decay", [0, 0.999], [1, -0.1, math.nan]),
        (EWC, "weight", [0, 1e9], [-1, math.inf, math.nan]),
        (EWC, "decay", [None, 0, 1], [1.1]),
        (BiC, "validation", [0.5], [0, 1]),
        (LUCIR, "margin", [0, 2], [2.1]),
        (CLSER, "rates", [(1, 0.1), [0.5, 1]], [(1, 0), [1.1, 1]]),
        (Recipe, "decay_at", [(), [1, 2]], [(3, 0)]),
    ],
)
def test_the_ends_of_a_range(kind, name, accepted, refused):
    for value in accepted:
        assert getattr(kind(**{name: value}), name) == value
    for value in refused:
        with pytest.raises(UsageError, match=name):
            kind(**{name: value})
