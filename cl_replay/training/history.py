"""Where a run stands, and what it has found so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

Row = list[float | None]


@dataclass
class Cursor:
    """The next epoch to train."""

    task: int = 0
    stage: int = 0
    epoch: int = 0

    @property
    def seed_position(self) -> tuple[int, int, int]:
        """What an epoch's draws are seeded by. A change here changes every result."""
        return self.task, self.stage, self.epoch


@dataclass
class History:
    """Plain data, which goes into checkpoints and `results.json`."""

    matrix: list[Row] = field(default_factory=list)
    untrained: list[float] = field(default_factory=list)
    plans: list[dict[str, Any]] = field(default_factory=list)
    after_stage: list[dict[str, Any]] = field(default_factory=list)
    forks: list[dict[str, Any]] = field(default_factory=list)
    samples_trained: int = 0
    train_seconds: float = 0.0
    test_sizes: list[int] = field(default_factory=list)
    other_matrices: dict[str, list[Row]] = field(default_factory=dict)
    """Such as `matrix_task_il` or `NearestMean/matrix`. They may lack rows at the end."""


class TrainingClock:
    """Adds wall time to `history.train_seconds`."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.since = time.perf_counter()

    def tick(self) -> None:
        now = time.perf_counter()
        self.history.train_seconds += now - self.since
        self.since = now

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.tick()
        yield
        self.since = time.perf_counter()
