"""What makes two runs of a sweep the same run: their settings, their data's content, and their own code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from cl_replay.common.hashing import sha256
from cl_replay.errors import UsageError, require
from cl_replay.migrations import is_same_run, sweep_runs, without_added_defaults
from cl_replay.results.file import RESULTS, results_in
from cl_replay.settings.content import UNKNOWN, content_of, files_of
from cl_replay.settings.groups import DECISIVE_FLAGS
from cl_replay.settings.source_files import source_text

Config = dict[str, Any]
Stamps = dict[Path, str]
"""A stamp for each file, which changes if the file is edited while the sweep runs."""


class Resolved:
    """A variant whose arguments have been checked, with digests of the code and the files that they name.

    Args:
        config: All that is needed to start a run of the variant.
        settings: The settings that decide its results.
        **others: Further code or files on which its results depend.
    """

    def __init__(self, config: Config, settings: Config, **others: Any) -> None:
        self.config, self.settings = config, settings
        parts = [*settings.items(), *others.items()]
        self.content = {key: digest for name, part in parts for key, digest in content_of(part, name).items()}
        self.stamps = {file: _stamp(file) for name, part in parts for file in files_of(part, name)}
        for name, digest in self.content.items():
            require(digest != UNKNOWN, f"{name} cannot be compared between runs: use a def at the top of a file")


class ResolvedFit(Resolved):
    """A variant that `cl-replay fit` trains. `build_stream` builds its stream for a seed."""

    def __init__(self, config: Config, build_stream: Callable[[int], Any]) -> None:
        data = config["data"]["init_args"]
        self.build_stream, self.source = build_stream, data.get("source")
        self.data_follows_seed = build_stream(0).content_follows_seed
        self.file = Path(str(self.source))  # The parser has made the name of an existing file absolute.
        others = {} if self.file.is_absolute() else {"data.source": self.source}
        if data.get("run"):
            others["extended"] = Path(data["run"], RESULTS)
        super().__init__(config, _exact_settings(config), **others)
        self.stamps[self.file] = _stamp(self.file)


class Folders:
    """Finds each run's folder by the key that ends its name, so a renamed variant keeps its runs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_key = {path.name.rpartition("-")[2]: path for path in sorted(root.glob("*-seed*-*"))}
        self._earlier = {x: (own["seed_everything"], _exact_settings(own)) for x, own in sweep_runs(root).items()}
        self._content_ids: dict[Any, str] = {}

    def find(self, variant: Resolved, seed: int, label: str) -> Path:
        data, earlier = None, None
        if isinstance(variant, ResolvedFit):
            content_id = self._content_id(variant, seed)
            data, earlier = content_id or variant.source, self._earlier_folder(variant, seed, content_id)
        key = sha256([yaml.safe_dump([seed, variant.settings, variant.content, data]).encode()])[:12]
        return self._by_key.setdefault(key, earlier or self.root / f"{label}-seed{seed}-{key}")

    def _content_id(self, variant: ResolvedFit, seed: int) -> str:
        """Reads the data once for all variants and seeds that share it."""
        data = repr(variant.config["data"]), seed if variant.data_follows_seed else None
        if data not in self._content_ids:
            try:
                self._content_ids[data] = variant.build_stream(seed).content_id()
            except UsageError:
                if not variant.file.exists():
                    raise
                # An extension's texts cannot be read without its model. The run reports any other error.
                self._content_ids[data] = _stamp(variant.file)
        return self._content_ids[data]

    def _earlier_folder(self, variant: ResolvedFit, seed: int, content_id: str) -> Path | None:
        def fingerprint() -> str:
            stream = variant.build_stream(seed)
            stream.setup("fit")
            return stream.fingerprint

        for folder, recorded in self._earlier.items():
            if recorded == (seed, variant.settings) and is_same_run(
                results_in(folder), variant.content, variant.source, content_id, fingerprint
            ):
                return folder
        return None


def decisive(config: Config) -> Config:
    """The settings of `fit` that decide a run's result, apart from its seed."""
    trainer = {flag: config["trainer"][flag] for flag in DECISIVE_FLAGS}
    # How many devices there are counts, and which they are does not. A strategy counts if it has arguments.
    devices, strategy = str(trainer["devices"]), config["trainer"]["strategy"]
    trainer["devices"] = str(len(devices.strip("[],").split(","))) if {"[", ","} & set(devices) else devices
    trainer["strategy"] = None if isinstance(strategy, str) else strategy
    return {
        "model": config["model"],
        "data": config["data"],
        "trainer": trainer,
        "compile": bool(config.get("compile")),
    }


def require_unchanged(stamps: Stamps) -> None:
    """Refuses files that were edited after the sweep began, since the runs' folders are keyed by their content."""
    for file, stamp in stamps.items():
        require(_stamp(file) == stamp, f"{file} has changed since the sweep began: run the sweep again")


def _stamp(file: Path) -> str:
    if file.suffix == ".py":
        return sha256([source_text(file).encode()])
    return f"{file.stat().st_size} {file.stat().st_mtime_ns}" if file.is_file() else ""


def _exact_settings(config: Config) -> Config:
    """The settings that go into a run's key.

    `data.source` is left out, because the data's content is used instead.
    """
    settings = _without_unset(without_added_defaults(decisive(config)))
    settings["data"]["init_args"].pop("source", None)
    return settings


def _without_unset(value: Any, name: Any = "") -> Any:
    """Drops unset settings, so that one which a later release adds does not make every run a new one.

    Only a class's or a recipe's settings are left out. In free-form arguments, None is a value like any other.
    """
    if isinstance(value, dict):
        drops = name == "init_args" or "optimizer_args" in value
        return {key: _without_unset(item, key) for key, item in value.items() if not (drops and item is None)}
    return list(map(_without_unset, value)) if isinstance(value, list) else value
