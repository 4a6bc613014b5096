"""Carrying out a sweep's runs on this machine."""

import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cl_replay.experiments.sweep import Run
from cl_replay.experiments.workers import Worker


def run_locally(runs: list[Run], workers: list[Worker], announce: Callable[[str], None]) -> int:
    """Returns how many runs did not finish."""
    queue, stop, ended, announcing = iter(runs), threading.Event(), list[Run](), threading.Lock()

    def work(worker: Worker) -> None:
        while not stop.is_set() and (run := next(queue, None)):
            try:
                code = worker.train(run)
                outcome = "finished" if run.state == "finished" else f"FAILED: {run.last_words(code)}"
                if "out of memory" in outcome and len(workers) > 1:
                    outcome += f". {len(workers)} runs share this machine: lower --jobs, and run this again"
            except OSError as error:
                outcome = f"FAILED: {error}"
            if stop.is_set():
                return
            with announcing:
                ended.append(run)
                announce(f"[{len(ended)}/{len(runs)}] {run.name}: {outcome}")

    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            list(pool.map(work, workers))
        except BaseException:
            stop.set()
            for worker in workers:
                worker.stop()
            announce("Stopping. The same command carries on.")
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
    return sum(run.state != "finished" for run in runs)
