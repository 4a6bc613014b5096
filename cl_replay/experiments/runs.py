"""Finding runs on disk, and telling which variant each belongs to."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.experiments.naming import distinguishing, flatten_results, with_added_settings
from cl_replay.files import write_json

MANIFEST = "sweep.json"
MANIFEST_FORMAT = 1
RESULTS_FORMAT = 1
SELECTION = "selection.json"
SELECTION_FORMAT = 1
TUNING = "tuning"
"""The folder, within a sweep's, of the runs that `select` chooses by."""
LOG = "output.log"


@dataclass
class Record:
    """`results` is None for a run that has not started, or whose file is unreadable."""

    condition: str
    variant: str
    seed: int
    folder: Path
    results: dict[str, Any] | None


@dataclass
class Found:
    records: list[Record]
    baseline: str | None
    problems: list[str]
    choices: list[dict[str, Any]] = field(default_factory=list)
    """What `select` tried and chose for each variant."""


def state_of(folder: Path) -> str:
    try:
        if read_results(folder / "results.json")["complete"]:
            return "finished"
    except UsageError:
        pass  # Starting or resuming writes the results anew.
    return "unfinished" if (folder / "last.ckpt").exists() else "new"


def read_results(path: Path) -> dict[str, Any]:
    return _read(path, RESULTS_FORMAT, {"complete", "matrix", "measure", "settings", "seed"})


def find_runs(paths: Sequence[Path]) -> Found:
    """A sweep's folder gives the runs of its current settings; any other folder, every run below it."""
    found = Found([], None, [])
    for path in paths:
        require(path.exists(), f"there is no folder at {path}")
    folders = [path.resolve() if path.is_dir() else path.resolve().parent for path in paths]
    sweeps = list(dict.fromkeys(file.parent for folder in folders for file in sorted(folder.rglob(MANIFEST))))
    shown = [sweep for sweep in sweeps if not (sweep.name == TUNING and sweep.parent in sweeps)]
    for sweep in shown:
        is_unique = [each.name for each in shown].count(sweep.name) == 1
        name = sweep.name if is_unique else sweep.relative_to(os.path.commonpath(shown)).as_posix()
        _add_sweep(found, sweep, name if len(shown) > 1 else "")
    below = dict.fromkeys(file.parent for folder in folders for file in sorted(folder.rglob("results.json")))
    loose = {f: results for f in below if f.parent not in sweeps and (results := _try(f, found.problems))}
    found.records += _name_by_settings(loose)
    require(found.records, f"found no runs in {', '.join(map(str, paths))}. {' '.join(found.problems)}".strip())
    return found


def supersede_selection(sweep: Path) -> None:
    """Until the tuning runs have finished, a report shows the earlier choice, and must say so."""
    if (file := sweep / SELECTION).exists():
        write_json(file, _read(file, SELECTION_FORMAT, {"choices"}) | {"superseded": True})


def _add_sweep(found: Found, sweep: Path, prefix: str) -> None:
    def condition(entry: dict[str, Any]) -> str:
        return " / ".join(filter(None, [prefix, entry["condition"]]))

    manifest = _read(sweep / MANIFEST, MANIFEST_FORMAT, {"runs", "baseline"})
    found.baseline = found.baseline or manifest["baseline"]
    for run in manifest["runs"]:
        folder = sweep / run["folder"]
        found.records.append(
            Record(condition(run), run["variant"], run["seed"], folder, _try(folder, found.problems))
        )
    if (sweep / SELECTION).exists():
        selection = _read(sweep / SELECTION, SELECTION_FORMAT, {"choices"})
        found.choices += [choice | {"condition": condition(choice)} for choice in selection["choices"]]
        if selection.get("superseded"):
            found.problems.append(f"{sweep.name} is being tuned anew, and these runs are of its earlier choice.")


def _read(path: Path, version: int, keys: set[str]) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    require(isinstance(content, dict) and type(content.get("format")) is int, f"{path} is not from cl_replay")
    require(content["format"] <= version, f"{path} has format {content['format']}, from a later cl_replay")
    require(keys <= content.keys(), f"{path} lacks {', '.join(sorted(keys - content.keys()))}")
    return content


def _try(folder: Path, problems: list[str]) -> dict[str, Any] | None:
    if not (folder / "results.json").exists():
        return None
    try:
        return read_results(folder / "results.json")
    except UsageError as error:
        problems.append(f"Left out: {error}")
        return None


def _name_by_settings(runs: dict[Path, dict[str, Any]]) -> list[Record]:
    """Runs that differ only in their seed are one variant, named by its strategy and what else sets it apart."""
    records = []
    measures = list(dict.fromkeys(results["measure"] for results in runs.values()))
    for measure in measures:
        flats = {folder: flatten_results(own) for folder, own in runs.items() if own["measure"] == measure}
        paths: dict[str, Any] = {}
        for flat in flats.values():
            if "data content" in flat and "data.source" in flat:  # A copy of a file is the same data.
                flat["data.source"] = paths.setdefault(flat["data content"], flat["data.source"])
        for (folder, flat), own in zip(
            flats.items(), distinguishing(with_added_settings(list(flats.values()))), strict=True
        ):
            own.pop("model.replay", None)
            name = ", ".join(
                [flat["model.replay"], *(f"{key.removeprefix('model.')}={x}" for key, x in own.items())]
            )
            condition = measure if len(measures) > 1 else ""
            records.append(Record(condition, name, runs[folder]["seed"], folder, runs[folder]))
    return records
