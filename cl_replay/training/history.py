"""Where a run stands, and what it has found so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.settings import REVISION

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

    revision: int = REVISION
    matrix: list[Row] = field(default_factory=list)
    untrained: list[float] = field(default_factory=list)
    plans: list[dict[str, Any]] = field(default_factory=list)
    after_stage: list[dict[str, Any]] = field(default_factory=list)
    during: list[dict[str, Any]] = field(default_factory=list)
    """With `evaluate_every`: a `row` of accuracies for each `step`, and its `task`."""
    forks: list[dict[str, Any]] = field(default_factory=list)
    before_forks: list[dict[str, Any]] = field(default_factory=list)
    """For each fork, the parent's `model` settings and `content`."""
    samples_trained: int = 0
    train_seconds: float = 0.0
    test_sizes: list[int] = field(default_factory=list)
    never_predicted: list[str] = field(default_factory=list)
    """The rare classes that the latest evaluation never predicted."""
    other_matrices: dict[str, list[Row]] = field(default_factory=dict)
    """Such as `matrix_task_il` or `NearestMean/matrix`. They may lack rows at the end."""


class MatrixMaker:
    """Rows as a tensor, with NaN for None. Each is converted once, which keeps a long stream's metrics cheap."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Row, np.ndarray]] = {}

    def __call__(self, rows: list[Row]) -> Tensor:
        for row in rows:
            if id(row) not in self._known or self._known[id(row)][0] != row:
                self._known[id(row)] = list(row), np.array(row, dtype=float)
        return torch.from_numpy(np.stack([self._known[id(row)][1] for row in rows] or [np.array([np.nan])]))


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
