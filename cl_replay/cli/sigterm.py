"""Ending with 143 soon after SIGTERM, whatever the process is doing."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

EXIT_CODE = 143
GRACE_SECONDS = 20
"""Slurm kills a job 30 seconds after the signal, by default."""
LAG_SECONDS = 1
"""On a busy machine, training may have stopped for the signal before the thread hears of it."""


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """A thread does it, because no handler runs while the main thread waits in a collective or a library."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals, notifier = socket.socketpair()
    notifier.setblocking(False)
    handler = signal.signal(signal.SIGTERM, _leave_to_the_thread)
    descriptor = signal.set_wakeup_fd(notifier.fileno())
    is_over = threading.Event()
    threading.Thread(target=_watch, args=(signals, is_over), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        signal.set_wakeup_fd(descriptor)
        signal.signal(signal.SIGTERM, handler)
        notifier.close()


def _leave_to_the_thread(*args: Any) -> None:
    pass


def _watch(signals: socket.socket, is_over: threading.Event) -> None:
    with signals:
        if signal.SIGTERM not in (number[0] for number in iter(lambda: signals.recv(1), b"")):
            return
        # While it trains, Lightning has its own handler, and stops between two steps. Files are written atomically,
        # so at any other time there is nothing to wait for.
        is_training = signal.getsignal(signal.SIGTERM) is not _leave_to_the_thread
        if is_over.wait(GRACE_SECONDS if is_training else LAG_SECONDS):
            return
    # The other processes of a distributed run would wait for this one.
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.kill()
    os._exit(EXIT_CODE)
