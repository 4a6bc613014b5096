"""Finding runs on disk, and telling which variant each belongs to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import ilen, longest_common_prefix, map_reduce

from cl_replay.common.files import read_json
from cl_replay.errors import UsageError, require
from cl_replay.experiments.naming import (
    distinguishing,
    flatten_results,
    full_name,
    with_added_settings,
    with_own_settings,
)
from cl_replay.results.file import RESULTS, Results, read_results, results_in

MANIFEST = "sweep.json"
MANIFEST_FORMAT = 1
SELECTION = "selection.json"
SELECTION_FORMAT = 2
TUNING = "tuning"
"""The subfolder of a sweep that holds its tuning runs."""
LOG = "output.log"
DIVERGED = "diverged"
"""The name of an empty file that marks a run which ended with NaN or infinity."""
SLURM_JOB = "slurm-job"
JOB_FILES = (".job-", LOG, SLURM_JOB)
"""The prefixes of the files that a sweep puts in a run's folder before training starts."""
Choice = dict[str, Any]
"""What `select` tried and chose for one variant in one condition, as `selection.json` holds it."""


@dataclass
class Record:
    """One run that was found. `results` is None if the run has not started or its file is unreadable."""

    condition: str
    variant: str
    seed: int
    folder: Path
    results: Results | None


@dataclass
class Found:
    records: list[Record]
    baseline: str | None
    problems: list[str]
    choices: dict[tuple[str, str], Choice]
    """What `select` chose, by condition and variant."""


def state_of(folder: Path) -> str:
    if results_in(folder).get("complete"):
        return "finished"
    if (folder / DIVERGED).exists():
        return "diverged"
    return "unfinished" if (folder / "last.ckpt").exists() else "new"


def find_runs(paths: Sequence[Path]) -> Found:
    """Finds the runs in these folders.

    A sweep's folder gives only the runs of its current settings. Any other folder gives every run below it.
    """
    for path in paths:
        require(path.is_dir(), f"there is no folder at {path}")
    found = Found([], None, [], {})
    sweeps = _folders_with(MANIFEST, paths)
    shown = [sweep for sweep in sweeps if not (sweep.name == TUNING and sweep.parent in sweeps)]
    shared = ilen(longest_common_prefix(sweep.parts for sweep in shown))
    for sweep in shown:
        _add_sweep(found, sweep, "/".join(sweep.parts[shared:]))
    below = _folders_with(RESULTS, paths)
    loose = [(f, results) for f in below if f.parent not in sweeps and (results := _read(f, found.problems))]
    by_measure = map_reduce(loose, lambda run: run[1]["measure"])
    for measure, runs in by_measure.items():
        found.records += _name_by_settings(dict(runs), measure if len(by_measure) > 1 else "")
    require(found.records, f"found no runs in {', '.join(map(str, paths))}. {' '.join(found.problems)}")
    return found


def _folders_with(name: str, paths: Sequence[Path]) -> list[Path]:
    """The folders at or below these paths that hold a file of this name."""
    return list(dict.fromkeys(file.parent for path in paths for file in sorted(path.resolve().rglob(name))))


def _add_sweep(found: Found, sweep: Path, name: str) -> None:
    manifest = read_json(sweep / MANIFEST, MANIFEST_FORMAT, {"runs", "baseline"})
    found.baseline = found.baseline or manifest["baseline"]
    for run in manifest["runs"]:
        folder, condition = sweep / run["folder"], full_name(name, run["condition"])
        found.records.append(Record(condition, run["variant"], run["seed"], folder, _read(folder, found.problems)))
    if (sweep / SELECTION).exists():
        for choice in read_json(sweep / SELECTION, SELECTION_FORMAT, {"choices"})["choices"]:
            found.choices[full_name(name, choice["condition"]), choice["variant"]] = choice


def _read(folder: Path, problems: list[str]) -> Results | None:
    try:
        return read_results(folder / RESULTS) if (folder / RESULTS).exists() else None
    except UsageError as error:
        problems.append(f"Left out: {error}")
        return None


def _name_by_settings(runs: dict[Path, Results], condition: str) -> Iterator[Record]:
    """Runs that differ only in their seed are one variant, named by its strategy and what else sets it apart."""
    flats = list(map(flatten_results, runs.values()))
    paths: dict[str, Any] = {}
    for flat in flats:
        if "data content" in flat and "data.source" in flat:  # A copy of a file is the same data.
            flat["data.source"] = paths.setdefault(flat["data content"], flat["data.source"])
    differing = with_own_settings(flats, distinguishing(with_added_settings(flats)))
    for folder, flat, own in zip(runs, flats, differing, strict=True):
        settings = [f"{key.removeprefix('model.')}={x}" for key, x in own.items() if key != "model.replay"]
        name = ", ".join([flat["model.replay"], *settings])
        yield Record(condition, name, runs[folder]["seed"], folder, runs[folder])
