"""Decides when to write a checkpoint, so that writing takes only a small share of a run's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

WORK_PER_WRITE = 40
"""A checkpoint is due after training for this many times as long as the last one took to write."""
MOST_SECONDS = 600
SHORT_EPOCH = 10
"""A stop signal waits for the end of an epoch that takes fewer seconds than this. Slurm allows 30."""


@dataclass
class Pace:
    seconds: float | None
    """The time between checkpoints. If it is None, it depends on how long a write takes."""
    # A run starts with a write, which sets these times.
    cost: float = 0.0
    written: float = 0.0
    epoch_ended: float = 0.0
    has_unsaved_work: bool = False
    are_epochs_short: bool = False

    def end_epoch(self) -> bool:
        """Returns whether a checkpoint is due."""
        now, self.has_unsaved_work = time.monotonic(), True
        self.are_epochs_short, self.epoch_ended = now - self.epoch_ended < SHORT_EPOCH, now
        by_cost = min(WORK_PER_WRITE * self.cost, MOST_SECONDS)
        return now - self.written >= (by_cost if self.seconds is None else self.seconds)

    @contextmanager
    def writing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.written = self.epoch_ended = time.monotonic()
        self.cost, self.has_unsaved_work = self.written - start, False
