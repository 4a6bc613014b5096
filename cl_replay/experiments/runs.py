"""Finding runs on disk, and telling which variant each belongs to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.experiments.naming import distinguishing, flatten_results, with_added_settings

MANIFEST = "sweep.json"
MANIFEST_FORMAT = 1
RESULTS_FORMAT = 1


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


def read_results(path: Path) -> dict[str, Any]:
    return _read(path, RESULTS_FORMAT, {"complete", "matrix", "measure", "settings", "seed"})


def find_runs(paths: Sequence[Path]) -> Found:
    """A sweep's folder gives the runs of its current settings; any other folder, every run below it."""
    found = Found([], None, [])
    for path in paths:
        require(path.exists(), f"there is no folder at {path}")
    folders = [path.resolve() if path.is_dir() else path.resolve().parent for path in paths]
    sweeps = list(dict.fromkeys(file.parent for folder in folders for file in sorted(folder.rglob(MANIFEST))))
    for sweep in sweeps:
        manifest = _read(sweep / MANIFEST, MANIFEST_FORMAT, {"runs", "baseline"})
        found.baseline = found.baseline or manifest["baseline"]
        for run in manifest["runs"]:
            condition = " / ".join(filter(None, [sweep.name * (len(sweeps) > 1), run["condition"]]))
            folder = sweep / run["folder"]
            found.records.append(
                Record(condition, run["variant"], run["seed"], folder, _try(folder, found.problems))
            )
    below = dict.fromkeys(file.parent for folder in folders for file in sorted(folder.rglob("results.json")))
    loose = {f: results for f in below if f.parent not in sweeps and (results := _try(f, found.problems))}
    found.records += _name_by_settings(loose)
    require(found.records, f"found no runs in {', '.join(map(str, paths))}. {' '.join(found.problems)}".strip())
    return found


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
