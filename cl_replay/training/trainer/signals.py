"""Stopping for Ctrl-C and SIGTERM at a good moment."""

import signal
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from cl_replay.training.trainer.pacing import Pace


class HeldSignals:
    """Delays Ctrl-C and SIGTERM until the current epoch ends, so that the run can be saved first.

    A run cannot be saved inside an epoch. A signal is delayed only if epochs are short and some are not yet saved.
    A second signal is passed on at once.
    """

    def __init__(self, pace: Pace) -> None:
        self.pace, self.held = pace, 0
        self._handlers: dict[int, Any] = {}

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError):  # Only the main thread may set a handler.
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)

    def pass_on(self) -> None:
        if self.held and not self.pace.has_unsaved_work:
            number, self.held = self.held, 0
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


class StopTogether(Callback):
    """Under DDP, all processes stop before the same step, whichever of them got SIGTERM.

    Lightning's own handler broadcasts from wherever the signal finds a process, which hangs the others.
    """

    is_asked: bool

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.is_asked = False
        signal.signal(signal.SIGTERM, self._receive)  # Lightning puts the earlier handler back at the end.

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        asked = torch.full((1,), int(self.is_asked), device=trainer.strategy.root_device)
        torch.distributed.all_reduce(asked)
        if asked.item():
            # Lightning kills the first process when another has ended with an error code.
            getattr(trainer.strategy.launcher, "procs", []).clear()
            torch.distributed.all_reduce(asked)
            raise SIGTERMException

    def _receive(self, *args: Any) -> None:
        self.is_asked = True
