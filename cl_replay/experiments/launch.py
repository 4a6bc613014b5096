"""Carrying out a sweep's runs on this machine."""

import json
import shutil
import signal
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cl_replay.experiments.sweep import Run
from cl_replay.experiments.workers import Worker
from cl_replay.setting_table import INDIRECT, names


class Queue:
    """Hands out runs. Those of one family come one after another where possible, so that they can share stages."""

    def __init__(self, runs: list[Run], shares: bool) -> None:
        self._waiting = [(_family(run) if shares and "model" in run.config else None, run) for run in runs]
        self._sizes = Counter(family for family, _ in self._waiting)
        self._left, self._running = self._sizes.copy(), Counter[Path | None]()
        self._lock = threading.Lock()

    def take(self) -> tuple[Path | None, Run] | None:
        """A run, and the folder of the stages that it may share."""
        with self._lock:
            if not self._waiting:
                return None
            idle = (n for n, (family, _) in enumerate(self._waiting) if not (family and self._running[family]))
            family, run = self._waiting.pop(next(idle, 0))
            self._running[family] += 1
            return family, run

    def flags(self, family: Path | None) -> list[str]:
        return [f"--shared_stages={family}"] if family and (self._sizes[family] > 1 or family.exists()) else []

    def give_back(self, family: Path | None) -> None:
        with self._lock:
            self._running[family] -= 1
            self._left[family] -= 1
            if family and not self._left[family]:
                shutil.rmtree(family, ignore_errors=True)
                with suppress(OSError):
                    family.parent.rmdir()


def run_locally(runs: list[Run], workers: list[Worker], announce: Callable[[str], None], shares: bool) -> int:
    """Returns how many runs did not finish."""
    queue, stop, ended, announcing = Queue(runs, shares), threading.Event(), list[Run](), threading.Lock()

    def work(worker: Worker) -> None:
        while not stop.is_set() and (taken := queue.take()):
            family, run = taken
            try:
                code = worker.train(run, *queue.flags(family))
                outcome = "finished" if run.state == "finished" else f"FAILED: {run.last_words(code)}"
                if "out of memory" in outcome and len(workers) > 1:
                    outcome += f". {len(workers)} runs share this machine: lower --jobs, and run this again"
            except OSError as error:
                outcome = f"FAILED: {error}"
            if stop.is_set():
                return
            queue.give_back(family)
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


def _family(run: Run) -> Path:
    model = {name: value for name, value in run.config["model"]["init_args"].items() if name not in names(INDIRECT)}
    common = json.dumps([model, run.config["data"], run.config["trainer"]["precision"]], default=str)
    return run.folder.parent / ".shared" / f"{run.seed}-{zlib.crc32(common.encode()):08x}"
