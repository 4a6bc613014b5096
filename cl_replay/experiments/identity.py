"""What makes two runs of a sweep the same run: their settings, their data's content, and their own code."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cl_replay.errors import UsageError
from cl_replay.experiments.runs import MANIFEST, read_results
from cl_replay.settings import without_added_defaults

# The trainer flags that change a result. Where and how verbosely a run trains does not make it another run.
DECISIVE_FLAGS = (
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "callbacks",
)


@dataclass
class Resolved:
    """A variant whose arguments have been checked."""

    config: dict[str, Any]
    content: dict[str, str]
    """Digests of the code and files that the model and the callbacks name."""
    build_stream: Callable[[int], Any]
    """For a seed."""


class Folders:
    """Finds each run's folder by the key that ends its name, so a renamed variant keeps its runs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_key = {path.name.rpartition("-")[2]: path for path in sorted(root.glob("*-seed*-*"))}
        self._known: dict[Any, str] = {}

    def find(self, variant: Resolved, seed: int, label: str) -> tuple[Path, str]:
        """The folder, and the key of the settings alone."""
        config = {**variant.config, "seed_everything": seed}
        key = by_settings = _key(config)
        try:
            data = self._data_content(variant, seed)
        except UsageError:
            # The run itself will say why its data cannot be read. One that has finished stays so.
            key = self._listed_key(by_settings) or key
        else:
            if (data or variant.content) and not self._is_unrecorded_match(by_settings, variant, seed):
                key = _key(_without_path(config) if data else config, [data, variant.content])
        return self._by_key.setdefault(key, self.root / f"{label}-seed{seed}-{key}"), by_settings

    def _data_content(self, variant: Resolved, seed: int) -> str:
        data = repr(variant.config["data"])
        for entry in (data, (data, seed)):
            if entry in self._known:
                return self._known[entry]
        stream = variant.build_stream(seed)
        return self._known.setdefault((data, seed) if stream.content_follows_seed else data, stream.content_id())

    def _is_unrecorded_match(self, key: str, variant: Resolved, seed: int) -> bool:
        """Whether a run from before content was recorded has these settings, and was trained on this data."""
        try:
            results = read_results(self._by_key[key] / "results.json")
        except (KeyError, UsageError):
            return False
        # Such a run records content too once it has been resumed.
        if any(variant.content.get(name, digest) != digest for name, digest in results.get("content", {}).items()):
            return False
        entry = "fingerprint", repr(variant.config["data"]), seed
        if entry not in self._known:
            stream = variant.build_stream(seed)
            stream.setup("fit")
            self._known[entry] = stream.fingerprint
        return results.get("data_fingerprint") == self._known[entry]

    def _listed_key(self, by_settings: str) -> str | None:
        if not (self.root / MANIFEST).exists():
            return None
        listed = json.loads((self.root / MANIFEST).read_bytes())["runs"]
        return next(
            (run["folder"].rpartition("-")[2] for run in listed if run.get("settings") == by_settings), None
        )


def _without_path(config: dict[str, Any]) -> dict[str, Any]:
    """The data's content stands for it."""
    settings = {name: value for name, value in config["data"]["init_args"].items() if name != "source"}
    return {**config, "data": {**config["data"], "init_args": settings}}


def _key(config: dict[str, Any], content: Any = None) -> str:
    decisive = [
        config["seed_everything"],
        without_added_defaults(config["model"], "model"),
        without_added_defaults(config["data"], "data"),
        [config["trainer"][flag] for flag in DECISIVE_FLAGS],
    ]
    if content:
        decisive.append(content)
    return hashlib.sha256(yaml.safe_dump(_without_unset(decisive)).encode()).hexdigest()[:10]


def _without_unset(value: Any) -> Any:
    """So that a setting which a later release adds, unset by default, does not make every run a new one."""
    if isinstance(value, dict):
        return {key: _without_unset(item) for key, item in value.items() if item is not None}
    return [_without_unset(item) for item in value] if isinstance(value, list) else value
