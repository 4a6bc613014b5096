"""The process in which a sweep's run trains. `experiments.workers` starts it.

Given a config and flags, it starts or resumes the run in that config's folder. Given nothing, it imports the
libraries once, forks a process for each such request on its standard input, and answers with the exit code.
"""

import atexit
import gc
import importlib
import io
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from cl_replay.cli.main import main
from cl_replay.errors import UsageError
from cl_replay.experiments import function
from cl_replay.experiments.identity import require_unchanged
from cl_replay.experiments.runs import LOG, state_of

# Nothing here may start CUDA or a pool of threads, since neither survives a fork.
PRELOADED = ("cl_replay.cli.fit", "torch._dynamo", "sklearn.datasets")


def start_or_resume(config: str, *flags: str) -> None:
    folder = Path(config).parent
    # If a run has outlived a killed sweep, the next sweep waits for it here. Each process of DDP has its own lock.
    with FileLock(f"{config}-{os.environ.get('LOCAL_RANK', '0')}.lock"):
        state = state_of(folder)
        resume = [f"--ckpt_path={folder / 'last.ckpt'}"] if state == "unfinished" else []
        if state != "finished":
            try:
                require_unchanged(json.loads(Path(config).with_suffix(".stamps").read_bytes()))
            except UsageError as error:
                sys.exit(f"error: {error}")
            if "function" in (settings := yaml.safe_load(Path(config).read_bytes())):
                return function.call(settings, folder)
            main(["fit", f"--config={config}", f"--run_dir={folder}", *resume, *flags])


def serve() -> list[str]:
    """Returns only in a forked process, with its request."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run and the sweep get Ctrl-C themselves.
    answers = os.dup(1)
    os.dup2(2, 1)  # A library may print as it is imported.
    for name in PRELOADED:
        importlib.import_module(name)
    importlib.import_module("cl_replay.data.benchmarks").import_avalanche()
    # The parser's first use reads type stubs and docstrings, which it keeps.
    importlib.import_module("cl_replay.cli.parser").StreamCLI("fit", "", []).config_text()
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if child := os.fork():
            os.write(answers, f"{_wait_for(child)}\n".encode())
            continue
        os.close(answers)
        signal.signal(signal.SIGINT, on_interrupt)
        with Path(os.devnull).open() as nothing, Path(request[0]).with_name(LOG).open("ab") as log:
            for descriptor, file in enumerate([nothing, log, log]):
                os.dup2(file.fileno(), descriptor)
        return request
    os._exit(0)  # There is nothing to save, and unloading the libraries takes a second.


def _wait_for(child: int) -> int:
    def stop(*args: Any) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, stop)
    _, status = os.waitpid(child, 0)
    signal.signal(signal.SIGTERM, before)
    return os.waitstatus_to_exitcode(status)


def _exit_at_once() -> None:
    """Unloading the libraries would take longer than a short run. All else of a normal exit is done."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for file in (sys.stdout, sys.stderr, *(each for each in gc.get_objects() if issubclass(type(each), io.IOBase))):
        with suppress(OSError, ValueError):
            file.flush()
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1:]:
        start_or_resume(*sys.argv[1:])
    else:
        start_or_resume(*serve())
        _exit_at_once()
