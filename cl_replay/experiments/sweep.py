"""What a sweep file asks for, and the runs that it comes to."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.experiments.function import resolve_function, settings_of
from cl_replay.experiments.grid import Grid, Point, list_hint
from cl_replay.experiments.identity import Folders, Resolved, Stamps
from cl_replay.experiments.runs import LOG, MANIFEST, MANIFEST_FORMAT, TUNING, has_diverged, log_of, state_of
from cl_replay.files import read_yaml, write_json
from cl_replay.metric_table import METRICS
from cl_replay.presets import FOLDER, find_config

FORMAT = 1
SWEEPS = FOLDER / "sweeps"
KEYS = (
    "format",
    "base",
    "function",
    "set",
    "variants",
    "conditions",
    "seeds",
    "baseline",
    "slurm",
    "grid",
    "select",
)
MAX_RUNS = 100_000
FIRST_TUNING_SEED = 1000
SPLIT_IS_SELECTS = (
    "select tunes on its own split and reports on the test set: set select.validation, not data.validation"
)
Resolver = Callable[[list[str]], Resolved]
Groups = dict[tuple[str, str], dict[str, Any]]
"""For each condition and name, that variant's own settings."""


@dataclass
class Run:
    condition: str
    variant: str
    seed: int
    config: dict[str, Any]
    folder: Path
    settings_key: str
    stamps: Stamps

    @property
    def name(self) -> str:
        return " / ".join(filter(None, [self.condition, self.variant, f"seed {self.seed}"]))

    @property
    def state(self) -> str:
        return state_of(self.folder)

    @property
    def diverged(self) -> bool:
        return has_diverged(self.folder)

    def last_words(self, code: int) -> str:
        words = "".join(log_of(self.folder)[-1:]).strip() if code >= 0 else ""
        return f"{words or 'killed'} (exit {code}; see {self.folder / LOG})"


@dataclass
class Select:
    metric: str | None
    seeds: list[int]
    validation: float


class Sweep:
    """Every variant, under every condition, with every seed."""

    def __init__(self, name: str, seeds: list[int] | None = None) -> None:
        self.path = find_config(name, SWEEPS)
        spec = self._mapping("the file", read_yaml(self.path, names_under=("variants", "conditions", "baseline")))
        for key in spec:
            require_choice(str(self.path), key, KEYS)
        spec = {key: value for key, value in spec.items() if value is not None or key == "select"}
        self._require(spec.get("format", FORMAT) == FORMAT, f"this cl_replay reads sweeps of format {FORMAT}")
        self.function = spec.get("function")
        self._require(isinstance(self.function, str | None), "function must be an import path, such as my.train")
        self._require(
            not (self.function and "base" in spec), "a function has no base: give its settings under `set`"
        )
        self.shared = {
            **({} if self.function else {"config": spec.get("base")}),
            **self._mapping("set", spec.get("set")),
        }
        self.variants = self._named_settings("variants", spec)
        self.conditions = self._named_settings("conditions", spec) or {"": {}}
        require(self.variants, f"{self.path} names no variants")
        self.grids = {name: self._grid(name, spec.get("grid"), own) for name, own in self.variants.items()}
        for condition, own in self.conditions.items():
            self._require_outside_grids(own, f"the condition {condition}")
        self.slurm = self._mapping("slurm", spec.get("slurm"))
        self.seeds = self._seeds(seeds or spec.get("seeds"))
        self.select = None if spec.get("select", False) is False else self._select(spec["select"])
        names = list(self.variants if self.select else self._points(self.variants))
        self.baseline = str(spec.get("baseline", names[0]))
        require_choice(f"{self.path}: baseline", self.baseline, names)

    def runs(self, root: Path, resolve: Resolver, flags: list[str]) -> list[Run]:
        """Each point of a grid is a variant of its own, but with `select` those variants are left out."""
        for word, following in zip(flags, [*flags[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                self._require_outside_grids({flag[2:]: value if equals else following}, "the command")
        fixed = [name for name, grid in self.grids.items() if not (self.select and grid.values)]
        runs = self._runs(root, resolve, flags, self._groups(fixed), self.seeds)
        self._require_distinct(runs)
        if self.select and not self.function:
            require(not any(run.config["data"]["init_args"].get("validation") for run in runs), SPLIT_IS_SELECTS)
        return runs

    def tuning_runs(self, root: Path, resolve: Resolver, flags: list[str]) -> list[Run]:
        assert self.select is not None
        share, metric = self.select.validation, self.select.metric
        groups = self._groups([name for name, grid in self.grids.items() if grid.values])

        def on_validation(arguments: list[str]) -> Resolved:
            config = resolve(arguments).config
            _require_measured(metric, config)
            kind, settings = config["data"]["class_path"], config["data"]["init_args"]
            if kind == "cl_replay.data.RegressionStream":
                return resolve(arguments)  # Another seed draws other samples, and errors are exact.
            require("validation" in settings, f"select needs a validation split, and {kind} has none")
            require(not settings["validation"], SPLIT_IS_SELECTS)
            return resolve([*arguments, f"--data.validation={share}"])

        runs = self._runs(root / TUNING, on_validation, flags, groups, self.select.seeds)
        self._require_distinct(runs)
        return runs

    def chosen_runs(
        self, root: Path, resolve: Resolver, flags: list[str], chosen: dict[tuple[str, str], Point]
    ) -> list[Run]:
        """Two variants may have come to the same point, and then have the same folders."""
        groups = {
            (condition, name): _at(own, chosen.get((condition, name), {}))
            for condition in self.conditions
            for name, own in self.variants.items()
        }
        return self._runs(root, resolve, flags, groups, self.seeds)

    def _points(self, variants: Iterable[str]) -> dict[str, dict[str, Any]]:
        return {
            self.grids[name].name(name, point): _at(self.variants[name], point)
            for name in variants
            for point in self.grids[name].points()
        }

    def _groups(self, variants: list[str]) -> Groups:
        points = self._points(variants)
        return {(condition, name): own for condition in self.conditions for name, own in points.items()}

    def _runs(self, root: Path, resolve: Resolver, flags: list[str], groups: Groups, seeds: list[int]) -> list[Run]:
        """The runs, seed by seed, so that pairs finish early. `resolve` checks arguments; later ones win."""
        resolved, is_tuning = {}, seeds is not self.seeds
        for (condition, variant), own in groups.items():
            group = " / ".join(filter(None, [condition, variant]))
            layers = (self.shared, self.conditions[condition], own)
            try:
                if self.function:
                    share = self.select.validation if self.select and is_tuning else None
                    settings = layers[0] | layers[1] | own | settings_of(flags)
                    resolved[condition, variant] = resolve_function(
                        self.function, self.path.parent, settings, share
                    )
                    continue
                found = resolve([*(flag for layer in layers for flag in self._flags(layer)), *flags])
                _require_many_runs_possible(found.config, len(seeds))
            except UsageError as error:
                hint = list_hint(str(error), self.shared | self.conditions[condition] | own)
                raise UsageError(f"variant {group}: {error}{hint}") from error
            job_type = f"{self.path.stem} tuning" if is_tuning else self.path.stem
            found.config["wandb_args"] = {"group": group, "job_type": job_type, **found.config["wandb_args"]}
            resolved[condition, variant] = found
        folders, runs = Folders(root), []
        for seed in seeds:
            for (condition, variant), found in resolved.items():
                label = re.sub(r"[^\w.]+", "-", f"{condition} {variant}").strip("-.")[:60] or "run"
                folder, key = folders.find(found, seed, label)
                config = {**found.config, "seed_everything": seed}
                runs.append(Run(condition, variant, seed, config, folder, key, found.stamps))
        return runs

    def write_manifest(self, root: Path, runs: list[Run]) -> None:
        listed = [
            {"condition": run.condition, "variant": run.variant, "seed": run.seed}
            | {"folder": run.folder.name, "settings": run.settings_key}
            for run in runs
        ]
        baseline = self.baseline if any(run.variant == self.baseline for run in runs) else runs[0].variant
        write_json(root / MANIFEST, {"format": MANIFEST_FORMAT, "baseline": baseline, "runs": listed})

    def _require_distinct(self, runs: list[Run]) -> None:
        variants: dict[tuple[str, Path], str] = {}
        for run in runs:
            first = variants.setdefault((run.condition, run.folder), run.variant)
            problem = f"the variants {first} and {run.variant} come to the same run: change or drop one"
            require(first == run.variant, problem)
        conditions: dict[tuple[Path, ...], str] = {}
        for condition in self.conditions if runs else ():
            folders = tuple(run.folder for run in runs if run.condition == condition)
            first = conditions.setdefault(folders, condition)
            problem = f"the conditions {first} and {condition} come to the same runs: change or drop one"
            require(first == condition, problem)

    def _require_outside_grids(self, settings: Point, who: str) -> None:
        for variant, grid in self.grids.items():
            both = grid.shared_with(settings)
            require(not both, f"both {who} and the grid of {variant} set {', '.join(both)}: keep one")

    def _grid(self, name: str, common: Any, own: dict[str, Any]) -> Grid:
        """A variant's own settings beat the file's grid, and its own grid beats both."""
        where = f"{self.path}: the grid of {name}"
        shared = Grid(self._mapping("grid", common))
        private = Grid(self._mapping(f"variants.{name}.grid", own.pop("grid", None)))
        shared.check(where)
        private.check(where)
        # A flag that both grids have keeps its place in the points' names.
        kept = shared.without(own, *private.layers())
        both = kept.shared_with(own)
        require(not both, f"{where} sets {', '.join(both)} along with other settings, and so does {name}: keep one")
        order = [x for x in shared.values if x in kept.values or (x in private.values and x not in own)]
        grid = Grid({flag: shared.values[flag] for flag in order} | private.values)
        grid.check(where)
        return grid

    def _select(self, given: Any) -> Select:
        given = {"metric": given} if isinstance(given, str) else given
        settings = {} if given is True else self._mapping("select", given)
        for key in settings:
            require_choice(f"{self.path}: select", key, ["metric", "seeds", "validation"])
        self._require(any(grid.values for grid in self.grids.values()), "select needs a grid to choose from")
        seeds = self._seeds(settings.get("seeds", 2), FIRST_TUNING_SEED)
        both = sorted(set(seeds) & set(self.seeds))
        self._require(not both, f"select.seeds must not be reported too, and {both} would be")
        share, metric = settings.get("validation", 0.1), settings.get("metric")
        self._require(type(share) is float and 0 < share < 1, "select.validation is a share between 0 and 1")
        if not self.function and str(metric)[:1].islower():  # Any other name is checked against its runs.
            known = {each.key: each for own in METRICS.values() for each in own}
            require_choice(f"{self.path}: select.metric", metric, known)
        return Select(metric, seeds, share)

    def _flags(self, settings: dict[str, Any]) -> list[str]:
        """Within one layer, flags beat its configs."""
        flags = []
        for key, value in sorted(settings.items(), key=lambda item: item[0] != "config"):
            require(key not in ("seed_everything", "ckpt_path", "run_dir"), f"the sweep sets {key} itself")
            if key != "config":
                flags.append(f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}")
                continue
            for name in map(str, value if isinstance(value, list) else [value] if value else []):
                beside = self.path.parent / name
                flags.append(f"--config={beside if beside.is_file() else name}")
        return flags

    def _require(self, condition: object, problem: str) -> None:
        require(condition, f"{self.path}: {problem}")

    def _named_settings(self, key: str, spec: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {name: self._mapping(f"{key}.{name}", x) for name, x in self._mapping(key, spec.get(key)).items()}

    def _mapping(self, where: str, value: Any) -> dict[str, Any]:
        self._require(isinstance(value, dict | None), f"{where} must hold `key: value` pairs, not {value!r}")
        return {str(key): item for key, item in (value or {}).items()}

    def _seeds(self, given: Any, first: int = 0) -> list[int]:
        count = given if type(given) is int else len(given) if isinstance(given, list) else 0
        self._require(count > 0, f"seeds must be a list of numbers, or how many from {first} on")
        points = sum(len(grid.points()) for grid in self.grids.values())
        require(count * points * len(self.conditions) <= MAX_RUNS, f"a sweep has at most {MAX_RUNS:,} runs")
        seeds = list(range(first, first + given)) if type(given) is int else given
        require(all(type(s) is int and 0 <= s < 2**32 for s in seeds), f"seeds run from 0 to 2^32 - 1: {seeds}")
        require(len(set(seeds)) == len(seeds), f"a seed is named twice: {seeds}")
        return seeds


def _at(own: dict[str, Any], point: Point) -> dict[str, Any]:
    """A variant's settings and then the point's, which so win. A class stays in front of its arguments."""
    leading = {flag for flag in point if any(other.startswith(f"{flag}.") for other in own)}
    return {flag: value for flag, value in own.items() if flag not in point or flag in leading} | point


def _require_many_runs_possible(config: dict[str, Any], seeds: int) -> None:
    fixed = all(config[part]["init_args"].get("seed") is not None for part in ("model", "data"))
    require(
        seeds == 1 or not fixed,
        "model.seed and data.seed are both set, so every seed would be the same run: unset one",
    )
    require(
        not (config["wandb"] and os.environ.get("WANDB_RUN_ID")),
        "with one W&B id, all runs of the sweep would write into one W&B run: unset WANDB_RUN_ID",
    )


def _require_measured(key: str | None, config: dict[str, Any]) -> None:
    """Refuses a metric that the settings rule out. A benchmark chooses its own scenario."""
    model, scenario = config["model"]["init_args"], config["data"]["init_args"].get("scenario")
    require(model.get("evaluate") != "never", "select needs model.evaluate, which is never")
    asked = str(model.get("metrics"))
    if key and key[0].isupper():
        name = key.removesuffix("_bwt")
        require(re.search(rf"\b{re.escape(name)}\b", asked), f"select.metric: {name} must be in model.metrics")
    for metric in (each for each in METRICS["accuracy"] if each.key == key):
        exists = not scenario or metric.exists_in(scenario)
        require(exists, f"select.metric: {key} needs the {metric.only_in} scenario")
        require((metric.on_request or "") in asked, f"{metric.on_request} must be in model.metrics")
        require(metric.also_takes != "during" or model.get("evaluate_every"), f"{key} needs model.evaluate_every")
