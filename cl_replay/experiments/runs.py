"""Finding runs on disk, and telling which variant each belongs to."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cl_replay.common.files import read_json
from cl_replay.errors import UsageError, require
from cl_replay.experiments.naming import distinguishing, flatten_results, with_added_settings
from cl_replay.results.file import RESULTS, read_results, results_in

MANIFEST = "sweep.json"
MANIFEST_FORMAT = 1
SELECTION = "selection.json"
SELECTION_FORMAT = 1
TUNING = "tuning"
"""The folder, within a sweep's, of the runs that `select` chooses by."""
LOG = "output.log"
DIVERGED = "diverged"
"""An empty file in the folder of a run that NaN or infinity ended."""
SLURM_JOB = "slurm-job"
JOB_FILES = (".job-", LOG, SLURM_JOB)
"""The names of the files that a sweep puts in a run's folder before it trains begin with these."""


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
    if results_in(folder).get("complete"):
        return "finished"
    if (folder / DIVERGED).exists():
        return "diverged"
    return "unfinished" if (folder / "last.ckpt").exists() else "new"


def has_diverged(folder: Path) -> bool:
    return state_of(folder) == "diverged"


def find_runs(paths: Sequence[Path]) -> Found:
    """A sweep's folder gives the runs of its current settings; any other folder, every run below it."""
    found = Found([], None, [])
    sweeps = _folders_with(MANIFEST, paths)
    shown = [sweep for sweep in sweeps if not (sweep.name == TUNING and sweep.parent in sweeps)]
    for sweep in shown:
        is_unique = [each.name for each in shown].count(sweep.name) == 1
        name = sweep.name if is_unique else sweep.relative_to(os.path.commonpath(shown)).as_posix()
        _add_sweep(found, sweep, name if len(shown) > 1 else "")
    below = _folders_with(RESULTS, paths)
    loose = {f: results for f in below if f.parent not in sweeps and (results := _try(f, found.problems))}
    found.records += _name_by_settings(loose)
    require(found.records, f"found no runs in {', '.join(map(str, paths))}. {' '.join(found.problems)}".strip())
    return found


def _folders_with(name: str, paths: Sequence[Path]) -> list[Path]:
    """The folders at or below these paths that hold a file of this name. A path to a file stands for its folder."""
    files = []
    for path in map(Path.resolve, paths):
        require(path.exists(), f"there is no folder at {path}")
        files += sorted((path if path.is_dir() else path.parent).rglob(name))
    return list(dict.fromkeys(file.parent for file in files))


def _add_sweep(found: Found, sweep: Path, prefix: str) -> None:
    def condition(entry: dict[str, Any]) -> str:
        return " / ".join(filter(None, [prefix, entry["condition"]]))

    manifest = read_json(sweep / MANIFEST, MANIFEST_FORMAT, {"runs", "baseline"})
    found.baseline = found.baseline or manifest["baseline"]
    for run in manifest["runs"]:
        folder = sweep / run["folder"]
        results = _try(folder, found.problems)
        found.records.append(Record(condition(run), run["variant"], run["seed"], folder, results))
    if (sweep / SELECTION).exists():
        selection = read_json(sweep / SELECTION, SELECTION_FORMAT, {"choices"})
        found.choices += [choice | {"condition": condition(choice)} for choice in selection["choices"]]


def _try(folder: Path, problems: list[str]) -> dict[str, Any] | None:
    if not (folder / RESULTS).exists():
        return None
    try:
        return read_results(folder / RESULTS)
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
        differing = distinguishing(with_added_settings(list(flats.values())))
        for (folder, flat), own in zip(flats.items(), differing, strict=True):
            settings = [f"{key.removeprefix('model.')}={x}" for key, x in own.items() if key != "model.replay"]
            name = ", ".join([flat["model.replay"], *settings])
            condition = measure if len(measures) > 1 else ""
            records.append(Record(condition, name, runs[folder]["seed"], folder, runs[folder]))
    return records
