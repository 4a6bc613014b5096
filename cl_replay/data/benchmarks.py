"""Importing Avalanche, and building its benchmarks, without writing to the home folder."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from cl_replay.data import storage
from cl_replay.errors import UsageError
from cl_replay.settings import import_object

AVALANCHE_HOME = "~/.avalanche"


def import_avalanche() -> Any:
    with warnings.catch_warnings(), _no_config_written():
        warnings.simplefilter("ignore")  # It warns of optional solvers that we never call.
        import avalanche
    return avalanche


@contextmanager
def _no_config_written() -> Iterator[None]:
    """Importing Avalanche writes a config file if there is none, and on a cluster the home may be read-only."""
    expand = os.path.expanduser
    if "avalanche" in sys.modules or os.access(expand(f"{AVALANCHE_HOME}/config.json"), os.R_OK):
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        instead = {AVALANCHE_HOME: folder, f"{AVALANCHE_HOME}/config.json": f"{folder}/config.json"}
        with mock.patch("os.path.expanduser", lambda path: instead.get(path) or expand(path)):
            yield


def built(benchmark: Any, arguments: dict[str, Any]) -> Any:
    """Its downloads go to our data folder, unless Avalanche has one already."""
    if not isinstance(benchmark, str):
        return benchmark
    config = import_avalanche().benchmarks.datasets.dataset_utils.AVALANCHE_CONFIG
    has_folder = os.access(Path(config["dataset_location"]).expanduser(), os.R_OK)
    with mock.patch.dict(config, {} if has_folder else {"dataset_location": str(storage.data_folder())}):
        try:
            return import_object("data.benchmark", benchmark)(**arguments)
        except TypeError as error:
            raise UsageError(f"data.benchmark_args: {error}") from error
