"""A user's function as the run of a sweep."""

import inspect
import sys
import traceback
from pathlib import Path
from typing import Any

from cl_replay.content import content_of, digest, files_of
from cl_replay.errors import UsageError, require
from cl_replay.experiments.identity import Resolved, stamps_of
from cl_replay.experiments.runs import LOG
from cl_replay.files import read_yaml_value
from cl_replay.results_file import RESULTS, read_results
from cl_replay.settings import import_object

VALIDATION = "validation"
"""A function with this parameter is given `select.validation` in tuning runs."""


def resolve_function(name: str, home: Path, settings: dict[str, Any], validation: float | None = None) -> Resolved:
    """`home` is the sweep file's folder."""
    config: dict[str, Any] = {"function": name, "path": [str(home.absolute()), str(Path.cwd())]}
    function = _imported(config)
    signature = inspect.signature(function)
    for own in ("seed", "folder"):
        require(own not in settings, f"the sweep sets {own} itself")
    if validation and VALIDATION in signature.parameters:
        require(
            not settings.get(VALIDATION), "select tunes on its own split: set select.validation, not validation"
        )
        settings = settings | {VALIDATION: validation}
    try:
        signature.bind(seed=0, folder="", **settings)
    except TypeError as error:
        raise UsageError(f"{name}(seed=, folder=, **settings) cannot be called: {error}") from error
    files = files_of(settings, "settings") | files_of(function, "function")
    content = content_of(settings, "settings") | {"function": digest(function)}
    return Resolved(config | {"settings": settings}, lambda seed: None, content, stamps_of(files))


def settings_of(flags: list[str]) -> dict[str, Any]:
    """From `--name value` or `--name=value`."""
    settings, words = {}, iter(flags)
    for word in words:
        name, equals, given = word.partition("=")
        value = given if equals else next(words, None)
        require(
            name.startswith("--") and value is not None,
            f"a function's settings are given as --name value, not {word}",
        )
        settings[name[2:]] = read_yaml_value(str(value))
    return settings


def call(config: dict[str, Any], folder: Path) -> None:
    """Ends the process with a last line that names the cause, unless the function leaves a complete result."""
    from lightning.pytorch import seed_everything

    name, seed = config["function"], config["seed_everything"]
    ours = {path for path in folder.iterdir() if path.name.startswith(".job-") or path.name in (LOG, "slurm-job")}
    if set(folder.iterdir()) - ours == {folder / RESULTS}:
        (folder / RESULTS).unlink()  # Of an unfinished call that saved nothing to go on from.
    seed_everything(seed, verbose=False)
    try:
        _imported(config)(seed=seed, folder=folder, **config["settings"])
        require((folder / RESULTS).exists(), f"it left no {RESULTS} in its folder: give that to a Scorecard")
        results = read_results(folder / RESULTS)
        require(results["complete"], f"its {RESULTS} lacks the last tasks' rows")
        if results["seed"] != seed:
            (folder / RESULTS).replace(folder / "results-of-another-seed.json")
            raise UsageError(
                f"it was given the seed {seed}, and used {results['seed']}: pass that to its ReplayLoop"
            )
    except Exception as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        sys.exit(f"error: {name}: {' '.join(cause.split())}")


def _imported(config: dict[str, Any]) -> Any:
    sys.path += [folder for folder in config["path"] if folder not in sys.path]
    function = import_object("function", config["function"])
    require(callable(function), f"function: {config['function']} cannot be called")
    return function
