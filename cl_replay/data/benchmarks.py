"""Importing Avalanche, and building its benchmarks."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cl_replay.data import storage
from cl_replay.errors import UsageError
from cl_replay.settings.description import import_object


def import_avalanche() -> Any:
    """Imports and returns Avalanche, without its warnings and even if the home folder is read-only."""
    with warnings.catch_warnings(action="ignore"), _writable_home():  # It warns of solvers that we never call.
        import avalanche
    return avalanche


@contextmanager
def _writable_home() -> Iterator[None]:
    """Importing Avalanche writes a config file if there is none, and on a cluster the home may be read-only."""
    home = Path.home()
    if os.access(home, os.W_OK) or os.access(home / ".avalanche/config.json", os.R_OK):
        yield
        return
    os.environ["HOME"] = tempfile.mkdtemp()
    try:
        yield
    finally:
        os.environ["HOME"] = str(home)


def built(benchmark: Any, arguments: dict[str, Any]) -> Any:
    """Returns the benchmark. If `benchmark` is the import path of a function, that is called with `arguments`.

    Downloads go to our data folder, unless Avalanche's own data folder exists already.
    """
    if not isinstance(benchmark, str):
        return benchmark
    config = import_avalanche().benchmarks.datasets.dataset_utils.AVALANCHE_CONFIG
    folder = config["dataset_location"]
    if not os.access(Path(folder).expanduser(), os.R_OK):
        config["dataset_location"] = str(storage.data_folder())
    try:
        return import_object("data.benchmark", benchmark)(**arguments)
    except TypeError as error:
        raise UsageError(f"data.benchmark_args: {error}") from error
    finally:
        config["dataset_location"] = folder
