"""Reads `results.json`, and adds the fields that every kind of run writes to it."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cl_replay import migrations
from cl_replay.common.files import read_json
from cl_replay.errors import UsageError

RESULTS = "results.json"
FORMAT = 1
Results = dict[str, Any]
_version = cache(version)


def as_results(fields: dict[str, Any], *libraries: str) -> Results:
    """A run's fields, with the format, and the versions of Python, this package, torch and `libraries`."""
    versions = {name: _version(name) for name in ("cl-replay", "torch", *libraries)}
    return {"format": FORMAT, **fields, "versions": {"python": platform.python_version(), **versions}}


def read_results(path: Path) -> Results:
    return migrations.results(read_json(path, FORMAT, {"complete", "matrix", "measure", "settings", "seed"}))


def results_in(folder: Path) -> Results:
    """Returns the results in a run's folder, or an empty dict if the file is missing or unreadable."""
    with suppress(UsageError):
        return read_results(folder / RESULTS)
    return {}
