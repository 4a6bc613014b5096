"""Where a run stands, and what it has found so far."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from more_itertools import padded

from cl_replay.results.metric_table import MATRIX
from cl_replay.settings.description import REVISION

Row = list[float | None]


@dataclass
class Cursor:
    """The next epoch to train."""

    task: int = 0
    stage: int = 0
    epoch: int = 0

    @property
    def seed_position(self) -> tuple[int, int, int]:
        """The numbers that seed an epoch's random draws. Changing them would change every result."""
        return self.task, self.stage, self.epoch


@dataclass
class History:
    """Everything that a run has measured so far, as plain data. It is saved in checkpoints and `results.json`."""

    revision: int = REVISION
    matrix: list[Row] = field(default_factory=list)
    untrained: list[float] = field(default_factory=list)
    next_accuracies: Row = field(default_factory=list)
    """The accuracy on each task just before it was trained. Unmeasured ones are None, or missing at the end."""
    plans: list[dict[str, Any]] = field(default_factory=list)
    after_stage: list[dict[str, Any]] = field(default_factory=list)
    during: list[dict[str, Any]] = field(default_factory=list)
    """With `evaluate_every`: a `row` of accuracies for each `step`, and its `task`."""
    forks: list[dict[str, Any]] = field(default_factory=list)
    before_forks: list[dict[str, Any]] = field(default_factory=list)
    """For each fork, the parent's `model` settings and `content`."""
    samples_trained: int = 0
    train_seconds: float = 0.0
    train_flops: int | None = None
    """It is None if FLOPs are not counted, or cannot be counted correctly."""
    state_bytes: int = 0
    """The most that the method has stored at the end of any task, apart from the buffer."""
    test_sizes: list[int] = field(default_factory=list)
    never_predicted: list[str] = field(default_factory=list)
    """The rare classes that the latest evaluation never predicted."""
    per_class: list[dict[str, Any]] = field(default_factory=list)
    best_recalls: list[list[float]] = field(default_factory=list)
    """The best recall so far of each class of each task, on that task's test samples."""
    other_matrices: dict[str, list[Row]] = field(default_factory=dict)
    """Further matrices by name, such as `matrix_task_il` or `NearestMean/matrix`.

    Their last rows may be missing.
    """

    @staticmethod
    def padded(row: Sequence[float | None], count: int) -> Row:
        """Pads a row with None to `count` entries, and replaces NaN with None."""
        return list(padded((None if x is None or math.isnan(x) else x for x in row), n=count))

    def add_rows(self, measured: dict[str, list[float]], tasks: int) -> None:
        """Appends a finished task's row to each matrix. `measured` is empty if the task was not evaluated."""
        for name, row in measured.items():
            if name != MATRIX:
                rows = self.other_matrices.setdefault(name, [])
                rows += [self.padded([], tasks) for _ in range(len(rows), len(self.matrix))]
                rows.append(self.padded(row, tasks))
        self.matrix.append(self.padded(measured.get(MATRIX, []), tasks))

    def grow(self, test_sizes: list[int]) -> None:
        """Widens the matrices for an extension.

        `test_sizes` has the test set's size for every task, old and new.
        """
        stages = [each["row"] for each in self.after_stage]
        for row in itertools.chain(self.matrix, stages, *self.other_matrices.values()):
            row += [None] * (len(test_sizes) - len(row))
        self.test_sizes = [now or before or 0 for now, before in itertools.zip_longest(test_sizes, self.test_sizes)]
        self.untrained = []  # The untrained network never saw the new tasks.
        # Without every test set nothing more is measured inside tasks, and the old measurements would mislead.
        during = self.during if all(test_sizes) else []
        self.during = [each | {"step": each["step"] - during[-1]["step"]} for each in during]  # Steps count anew.


@dataclass
class TrainingClock:
    """Adds wall time to `history.train_seconds`."""

    history: History
    since: float = field(default_factory=time.perf_counter)

    def tick(self) -> None:
        now = time.perf_counter()
        self.history.train_seconds += now - self.since
        self.since = now

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.tick()
        yield
        self.since = time.perf_counter()
