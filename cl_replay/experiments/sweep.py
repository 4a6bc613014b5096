"""What a sweep file asks for, and the runs that it comes to."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.experiments.identity import Folders, Resolved
from cl_replay.experiments.runs import MANIFEST, MANIFEST_FORMAT, read_results
from cl_replay.files import read_yaml, write_json
from cl_replay.presets import FOLDER, find_config

FORMAT = 1
SWEEPS = FOLDER / "sweeps"
KEYS = ("format", "base", "set", "variants", "conditions", "seeds", "baseline", "slurm")
MAX_RUNS = 100_000


@dataclass
class Run:
    condition: str
    variant: str
    seed: int
    config: dict[str, Any]
    folder: Path
    settings_key: str

    @property
    def name(self) -> str:
        return " / ".join(filter(None, [self.condition, self.variant, f"seed {self.seed}"]))

    @property
    def state(self) -> str:
        try:
            if read_results(self.folder / "results.json")["complete"]:
                return "finished"
        except UsageError:
            pass  # Starting or resuming writes the results anew.
        return "unfinished" if (self.folder / "last.ckpt").exists() else "new"


class Sweep:
    """Every variant, under every condition, with every seed."""

    def __init__(self, name: str, seeds: list[int] | None = None) -> None:
        self.path = find_config(name, SWEEPS)
        spec = self._mapping("the file", read_yaml(self.path))
        for key in spec:
            require_choice(str(self.path), key, KEYS)
        require(
            spec.get("format", FORMAT) == FORMAT, f"{self.path}: this cl_replay reads sweeps of format {FORMAT}"
        )
        self.shared = {"config": spec.get("base"), **self._mapping("set", spec.get("set"))}
        self.variants, self.conditions = (
            {
                name: self._mapping(f"{key}.{name}", value)
                for name, value in self._mapping(key, spec.get(key)).items()
            }
            for key in ("variants", "conditions")
        )
        require(self.variants, f"{self.path} names no variants")
        self.conditions = self.conditions or {"": {}}
        self.baseline = str(spec.get("baseline", next(iter(self.variants))))
        require_choice(f"{self.path}: baseline", self.baseline, self.variants)
        self.slurm = self._mapping("slurm", spec.get("slurm"))
        self.seeds = self._seeds(seeds or spec.get("seeds"))

    def runs(self, root: Path, resolve: Callable[[list[str]], Resolved], flags: list[str]) -> list[Run]:
        """Seed by seed, so that pairs finish early. `resolve` checks arguments, of which later ones win."""
        resolved = {}
        for condition, common in self.conditions.items():
            for variant, own in self.variants.items():
                group = " / ".join(filter(None, [condition, variant]))
                try:
                    found = resolve([*self._flags(self.shared), *self._flags(common), *self._flags(own), *flags])
                    self._require_seeds_matter(found.config)
                except UsageError as error:
                    raise UsageError(f"variant {group}: {error}") from error
                found.config["wandb_args"] = {
                    "group": group,
                    "job_type": self.path.stem,
                    **found.config["wandb_args"],
                }
                resolved[condition, variant] = found
        folders, runs = Folders(root), []
        owners: dict[tuple[str, Path], str] = {}
        for seed in self.seeds:
            for (condition, variant), found in resolved.items():
                label = re.sub(r"[^\w.]+", "-", f"{condition} {variant}").strip("-.")[:60] or "run"
                folder, key = folders.find(found, seed, label)
                first = owners.setdefault((condition, folder), variant)
                require(
                    first == variant, f"the variants {first} and {variant} come to the same run: change or drop one"
                )
                runs.append(Run(condition, variant, seed, {**found.config, "seed_everything": seed}, folder, key))
        self._require_conditions_differ(runs)
        return runs

    def write_manifest(self, root: Path, runs: list[Run]) -> None:
        listed = [
            {
                "condition": r.condition,
                "variant": r.variant,
                "seed": r.seed,
                "folder": r.folder.name,
                "settings": r.settings_key,
            }
            for r in runs
        ]
        write_json(root / MANIFEST, {"format": MANIFEST_FORMAT, "baseline": self.baseline, "runs": listed})

    def _require_seeds_matter(self, config: dict[str, Any]) -> None:
        fixed = all(config[part]["init_args"].get("seed") is not None for part in ("model", "data"))
        require(
            len(self.seeds) == 1 or not fixed,
            "model.seed and data.seed are both set, so every seed would be the same run: unset one",
        )

    def _require_conditions_differ(self, runs: list[Run]) -> None:
        owners: dict[tuple[Path, ...], str] = {}
        for condition in self.conditions:
            first = owners.setdefault(tuple(run.folder for run in runs if run.condition == condition), condition)
            require(
                first == condition,
                f"the conditions {first} and {condition} come to the same runs: change or drop one",
            )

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

    def _mapping(self, where: str, value: Any) -> dict[str, Any]:
        require(isinstance(value, dict | None), f"{self.path}: {where} must hold `key: value` pairs, not {value!r}")
        return {str(key): item for key, item in (value or {}).items()}

    def _seeds(self, given: Any) -> list[int]:
        count = given if type(given) is int else len(given) if isinstance(given, list) else 0
        require(count > 0, f"{self.path}: seeds must be a list of numbers, or how many from 0 on")
        require(
            count * len(self.variants) * len(self.conditions) <= MAX_RUNS, f"a sweep has at most {MAX_RUNS:,} runs"
        )
        seeds = list(range(given)) if type(given) is int else given
        require(all(type(s) is int and 0 <= s < 2**32 for s in seeds), f"seeds run from 0 to 2^32 - 1: {seeds}")
        require(len(set(seeds)) == len(seeds), f"a seed is named twice: {seeds}")
        return seeds
