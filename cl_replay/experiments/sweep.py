"""What a sweep file asks for, and the runs that it comes to."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.experiments.runs import MANIFEST, MANIFEST_FORMAT, read_results
from cl_replay.files import read_yaml, write_json
from cl_replay.presets import FOLDER, find_config
from cl_replay.settings import without_added_defaults

FORMAT = 1
SWEEPS = FOLDER / "sweeps"
KEYS = ("format", "base", "set", "variants", "conditions", "seeds", "baseline", "slurm")
MAX_RUNS = 100_000
# The trainer flags that change a result. Where and how verbosely a run trains does not make it another run.
DECISIVE_FLAGS = (
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "callbacks",
)


@dataclass
class Run:
    condition: str
    variant: str
    seed: int
    config: dict[str, Any]
    folder: Path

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

    def runs(self, root: Path, resolve: Callable[[list[str]], dict[str, Any]], flags: list[str]) -> list[Run]:
        """Seed by seed, so that pairs finish early. `resolve` checks arguments, and gives their whole config."""
        configs = {}
        for condition, common in self.conditions.items():
            for variant, own in self.variants.items():
                try:
                    config = resolve(
                        [*(f for part in (self.shared, common, own) for f in self._flags(part)), *flags]
                    )
                except UsageError as error:
                    raise UsageError(
                        f"variant {' / '.join(filter(None, [condition, variant]))}: {error}"
                    ) from error
                group = " / ".join(filter(None, [condition, variant]))
                config["wandb_args"] = {"group": group, "job_type": self.path.stem, **config["wandb_args"]}
                configs[condition, variant] = config
        # Found by their settings, so a renamed variant keeps its runs.
        folders = {path.name.rpartition("-")[2]: path for path in sorted(root.glob("*-seed*-*"))}
        runs = []
        for seed in self.seeds:
            for (condition, variant), shared in configs.items():
                config = {**shared, "seed_everything": seed}
                label = re.sub(r"[^\w.]+", "-", f"{condition} {variant}").strip("-.")[:60] or "run"
                key = _identity(config)
                folder = folders.setdefault(key, root / f"{label}-seed{seed}-{key}")
                runs.append(Run(condition, variant, seed, config, folder))
        return runs

    def write_manifest(self, root: Path, runs: list[Run]) -> None:
        listed = [
            {"condition": r.condition, "variant": r.variant, "seed": r.seed, "folder": r.folder.name} for r in runs
        ]
        write_json(root / MANIFEST, {"format": MANIFEST_FORMAT, "baseline": self.baseline, "runs": listed})

    def _flags(self, settings: dict[str, Any]) -> list[str]:
        flags = []
        for key, value in settings.items():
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


def _identity(config: dict[str, Any]) -> str:
    decisive = [
        config["seed_everything"],
        without_added_defaults(config["model"], "model"),
        without_added_defaults(config["data"], "data"),
        [config["trainer"][f] for f in DECISIVE_FLAGS],
    ]
    return hashlib.sha256(yaml.safe_dump(_without_unset(decisive)).encode()).hexdigest()[:10]


def _without_unset(value: Any) -> Any:
    """So that a setting which a later release adds, unset by default, does not make every run a new one."""
    if isinstance(value, dict):
        return {key: _without_unset(item) for key, item in value.items() if item is not None}
    return [_without_unset(item) for item in value] if isinstance(value, list) else value
