"""When a checkpoint is worth its cost."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

WORK_PER_WRITE = 40
"""A checkpoint is due after this many times as long as the last one took, so writing takes a fortieth of a run."""
MOST_SECONDS = 600
SHORT_EPOCH = 10
"""In seconds. A stop signal waits for the end of an epoch no longer than this, which is within Slurm's grace."""


class Pace:
    """`seconds` is the work that may be at risk. By default it follows from what a write costs."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds, self.cost = seconds, 0.0
        self.written = self.epoch_ended = time.monotonic()
        self.has_unsaved_work = self.are_epochs_short = False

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


class HeldSignals:
    """Holds Ctrl-C and SIGTERM back until the epoch ends, where it is short and earlier ones are not yet saved.

    No run can be saved from inside an epoch. A second signal is passed on at once.
    """

    def __init__(self, pace: Pace) -> None:
        self.pace, self.held = pace, 0
        self._handlers: dict[int, Any] = {}
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, self._receive)

    def pass_on(self) -> None:
        if number := self.held:
            self.held = 0
            self._handlers[number](number, None)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        if self.pace.has_unsaved_work and self.pace.are_epochs_short and not self.held:
            self.held = number
        else:
            self._handlers[number](number, frame)
