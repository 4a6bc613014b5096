"""What makes two runs of a sweep the same run: their settings, their data's content, and their own code."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cl_replay.content import CODE, FILES, content_of, files_of
from cl_replay.errors import UsageError, require
from cl_replay.experiments.runs import MANIFEST
from cl_replay.hashing import sha256
from cl_replay.migrations import without_added_defaults
from cl_replay.results_file import RESULTS, results_in
from cl_replay.setting_table import DECISIVE, names
from cl_replay.source_files import source_text

Config = dict[str, Any]
Stamps = dict[str, str]


@dataclass
class Resolved:
    """A variant whose arguments have been checked."""

    config: Config
    build_stream: Callable[[int], Any]
    """Builds the stream for a seed."""
    content: dict[str, str]
    """Digests of the code and files that the settings name."""
    stamps: Stamps
    """Stamps of those files and of the data's, to tell whether they change while the sweep runs."""

    @classmethod
    def of(cls, config: Config, build_stream: Callable[[int], Any]) -> "Resolved":
        source = _source_path(config)
        parts = decisive(_without_source(config) if source else config)
        if run := config["data"]["init_args"].get("run"):
            parts["extended"] = Path(run, RESULTS)
        files = {file for name, part in parts.items() for file in files_of(part, name)} | {source or Path()}
        content = {key: x for name, part in parts.items() for key, x in content_of(part, name).items()}
        return cls(config, build_stream, content, stamps_of(files))


def decisive(config: Config) -> Config:
    """The settings that decide a run's result, but for its seed."""
    trainer = {flag: config["trainer"][flag] for flag in names(DECISIVE)}
    # How many devices there are counts, and which they are does not. A strategy counts if it has arguments.
    devices, strategy = str(trainer["devices"]), config["trainer"]["strategy"]
    trainer["devices"] = str(len(devices.strip("[],").split(","))) if {"[", ","} & set(devices) else devices
    trainer["strategy"] = None if isinstance(strategy, str) else strategy
    parts = {part: without_added_defaults(config[part]) for part in ("model", "data")}
    return {**parts, "trainer": trainer, "compile": bool(config.get("compile"))}


def require_unchanged(stamps: Stamps) -> None:
    """A run's folder is named after its files as they were when the sweep began."""
    for name, now in _stamps(map(Path, stamps)).items():
        require(now == stamps[name], f"{name} has changed since the sweep began: run the sweep again")


class Folders:
    """Finds each run's folder by the key that ends its name, so a renamed variant keeps its runs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_key = {path.name.rpartition("-")[2]: path for path in sorted(root.glob("*-seed*-*"))}
        self._known: dict[Any, str] = {}

    def find(self, variant: Resolved, seed: int, label: str) -> tuple[Path, str]:
        """The folder, and the key of all but the data's content."""
        config = variant.config
        if "function" in config:
            key = _key([seed, config["function"], config["settings"], variant.content])
            return self._by_key.setdefault(key, self.root / f"{label}-seed{seed}-{key}"), key
        key = without_data = _key([seed, _exact(config), variant.content])
        try:
            data = self._data_content(variant, seed)
        except UsageError:
            # The run itself will say why its data cannot be read. If that is gone, a finished run stays so.
            folder = None if _source_path(config) else self._listed(without_data, variant, seed)
        else:
            key = _key([seed, _exact(_without_source(config) if data else config), variant.content, data])
            folder = self._by_key.get(key) or self._from_a_release(variant, seed, data)
        return folder or self._by_key.setdefault(key, self.root / f"{label}-seed{seed}-{key}"), without_data

    def _data_content(self, variant: Resolved, seed: int) -> str:
        data = repr(variant.config["data"])
        for entry in (data, (data, seed)):
            if entry in self._known:
                return self._known[entry]
        stream = variant.build_stream(seed)
        return self._known.setdefault((data, seed) if stream.content_follows_seed else data, stream.content_id())

    def _listed(self, key: str, variant: Resolved, seed: int) -> Path | None:
        manifest = self.root / MANIFEST
        for run in json.loads(manifest.read_bytes())["runs"] if manifest.exists() else []:
            folder, listed = self.root / run["folder"], run.get("settings")
            if listed == key or (listed == _released_key(variant.config, seed) and _agrees(folder, variant)):
                return folder
        return None

    def _from_a_release(self, variant: Resolved, seed: int, data: str) -> Path | None:
        """Earlier releases' keys left things out, so such a folder is checked against what it records."""
        config = _without_source(variant.config) if data else variant.config
        files = {name: x for name, x in variant.content.items() if name.startswith("model") and FILES not in x}
        folder = self._by_key.get(_released_key(config, seed, [data, files] if data or files else None))
        if folder is None and (folder := self._by_key.get(_released_key(variant.config, seed))):
            # The first release's key is of the settings alone.
            stream = variant.build_stream(seed)
            stream.setup("fit")
            folder = folder if results_in(folder).get("data_fingerprint") == stream.fingerprint else None
        return folder if folder and _agrees(folder, variant) else None


def _agrees(folder: Path, variant: Resolved) -> bool:
    """Whether an earlier release's run has the variant's settings and files. Its digests of code prove nothing."""
    recorded, file = results_in(folder).get("content", {}), folder / "config.yaml"
    config = yaml.safe_load(file.read_bytes()) if file.exists() else variant.config
    return (
        not any(digest.startswith(CODE) for digest in variant.content.values())
        and all(variant.content.get(name, digest) == digest for name, digest in recorded.items())
        and _exact(_without_source(config)) == _exact(_without_source(variant.config))
    )


def _source_path(config: Config) -> Path | None:
    """The parser has made the name of an existing file or folder absolute."""
    path = Path(str(config["data"]["init_args"].get("source")))
    return path if path.is_absolute() and path.exists() else None


def _without_source(config: Config) -> Config:
    """The config without `data.source`, for which the data's content stands."""
    settings = {name: value for name, value in config["data"]["init_args"].items() if name != "source"}
    return {**config, "data": {**config["data"], "init_args": settings}}


def stamps_of(files: Iterable[Path]) -> Stamps:
    return _stamps(file.absolute() for file in files if file.is_file())


def _stamps(files: Iterable[Path]) -> Stamps:
    stamps = {}
    for file in files:
        stat = (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else ()
        stamps[str(file)] = _key(source_text(file) if file.suffix == ".py" else list(stat))
    return stamps


def _exact(config: Config) -> Config:
    return _without_unset(decisive(config))


def _released_key(config: Config, seed: int, content: Any = None) -> str:
    parts, flags = decisive(config), [config["trainer"][flag] for flag in names(DECISIVE)[:5]]
    return _key(_without_unset([seed, parts["model"], parts["data"], flags, *[content] * bool(content)], True))


def _key(value: Any) -> str:
    return sha256([yaml.safe_dump(value).encode()])[:10]


def _without_unset(value: Any, everywhere: bool = False, name: Any = "") -> Any:
    """Drops unset settings, so that one which a later release adds does not make every run a new one.

    Only a class's or a recipe's settings are left out. In free-form arguments, None is a value like any other.
    """
    if isinstance(value, dict):
        drops = everywhere or name == "init_args" or "optimizer_args" in value
        kept = {key: item for key, item in value.items() if not (drops and item is None)}
        return {key: _without_unset(item, everywhere, key) for key, item in kept.items()}
    return [_without_unset(item, everywhere) for item in value] if isinstance(value, list) else value
