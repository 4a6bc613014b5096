"""Runs a user's function in a sweep, in place of `cl-replay fit`."""

import inspect
import sys
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.experiments.grid import Settings
from cl_replay.experiments.identity import Config, Resolved
from cl_replay.experiments.runs import JOB_FILES
from cl_replay.results.file import RESULTS, read_results
from cl_replay.settings.description import import_object


def resolve_function(name: str, home: Path, settings: Settings, validation: float | None) -> Resolved:
    """Imports the function, and checks that it accepts these settings.

    `home` is the sweep file's folder. `validation` is the share of data to hold out, or None outside tuning runs.
    """
    config: Config = {"function": name, "path": [str(home.absolute()), str(Path.cwd())]}
    function = _imported(config)
    signature = inspect.signature(function)
    if validation is not None and "validation" in signature.parameters:
        require(not settings.get("validation"), "select tunes on its own split: set select.validation instead")
        settings = settings | {"validation": validation}
    else:
        require(
            not validation,
            f"{name} has no parameter `validation`, so select would choose on its test data. Add one, and hold "
            "that share out of training. To choose on the test data, set `select: {validation: 0}`",
        )
    try:
        signature.bind(seed=0, folder="", **settings)
    except TypeError as error:
        raise UsageError(f"{name}(seed=, folder=, **settings) cannot be called: {error}") from error
    return Resolved(config | {"settings": settings}, settings, function=function)


def call_function(config: Config, seed: int, folder: Path) -> None:
    """Calls the function, and checks that it has written complete results for this seed."""
    from lightning.pytorch import seed_everything

    file = folder / RESULTS
    if [path for path in folder.iterdir() if not path.name.startswith(JOB_FILES)] == [file]:
        file.unlink()  # It is from an unfinished call that saved nothing to go on from.
    seed_everything(seed, verbose=False)
    _imported(config)(seed=seed, folder=folder, **config["settings"])
    require(file.exists(), f"the function left no {RESULTS} in its folder: pass `folder` to a Scorecard")
    results = read_results(file)
    require(results["complete"], f"the function's {RESULTS} lacks the last tasks' rows")
    if results["seed"] != seed:
        file.replace(folder / "results-of-another-seed.json")
        raise UsageError(f"the function was given the seed {seed}, and used {results['seed']} in its ReplayLoop")


def _imported(config: Config) -> Any:
    sys.path += [folder for folder in config["path"] if folder not in sys.path]
    function = import_object("function", config["function"])
    require(callable(function), f"function: {config['function']} cannot be called")
    return function
