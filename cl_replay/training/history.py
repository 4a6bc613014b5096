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


@dataclass
class History:
    """Plain data, which goes as it is into checkpoints and `results.json`."""

    matrix: list[Row] = field(default_factory=list)
    untrained: list[float] = field(default_factory=list)
    plans: list[dict[str, Any]] = field(default_factory=list)
    after_stage: list[dict[str, Any]] = field(default_factory=list)
    forks: list[dict[str, Any]] = field(default_factory=list)
    samples_trained: int = 0
    train_seconds: float = 0.0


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
