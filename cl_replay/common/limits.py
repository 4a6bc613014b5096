"""Upper limits on sizes. A larger value is surely a mistake, and is refused before memory is allocated for it."""

import math
from collections.abc import Sequence

from cl_replay.errors import require

MAX_TASKS = 2_000
MAX_CLASSES = 100_000
MAX_SAMPLES = 10**8
MAX_SAMPLE_VALUES = 2**24
MAX_TABLE_BYTES = 2**33
MAX_COLUMNS = 10_000
MAX_PARAMETERS = 2**32
MAX_MAGNITUDE = 1e15
"""The limit on a linear task's noise and true weights. A standard error needs their fourth powers to be finite."""


def check_samples(where: str, shape: Sequence[int]) -> None:
    require(math.prod(shape[:1]) <= MAX_SAMPLES, f"{where}: shape {tuple(shape)} is over {MAX_SAMPLES:,} samples")
    require(
        math.prod(shape[1:]) <= MAX_SAMPLE_VALUES,
        f"{where}: shape {tuple(shape)} is over {MAX_SAMPLE_VALUES:,} values in a sample",
    )
