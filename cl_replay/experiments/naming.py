"""Telling runs apart by the settings in which they differ."""

from collections.abc import Sequence
from typing import Any

from more_itertools import all_equal

from cl_replay.migrations import ADDED_DEFAULTS

Flat = dict[str, Any]


def flatten(value: Any, name: str) -> Flat:
    """Described settings or a config, by the dotted names of their flags. A class is given by its name."""
    if isinstance(value, dict) and "class_path" in value:
        path = value["class_path"]
        own = {name: path.rpartition(".")[2] if path.startswith("cl_replay.") else path}
        return own | flatten(value.get("init_args") or {}, name)
    if isinstance(value, dict) and "object" not in value and not name.endswith(("corruptions", "_args", ".args")):
        return {key: x for part, item in value.items() for key, x in flatten(item, f"{name}.{part}").items()}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "class_path" in value[0]:
        flat = flatten(dict(enumerate(value)), name)
        return {name: " + ".join(str(flat.pop(f"{name}.{number}", "?")) for number in range(len(value)))} | flat
    return {name: value}


def flatten_parts(parts: dict[str, Any]) -> Flat:
    return {key: x for name, part in parts.items() for key, x in flatten(part, name).items()}


def varying(flats: Sequence[Flat]) -> list[str]:
    """The settings that have more than one value among the runs that have them."""
    names = dict.fromkeys(name for flat in flats for name in flat)
    return [name for name in names if not all_equal(repr(flat[name]) for flat in flats if name in flat)]


def distinguishing(flats: Sequence[Flat]) -> list[Flat]:
    """Each run's settings that the others have too, with another value."""
    names = varying(flats)
    return [{name: value for name, value in flat.items() if name in names} for flat in flats]


def with_added_settings(flats: Sequence[Flat]) -> list[Flat]:
    """A run that lacks a setting which later runs of the same class have was made with it unset."""
    # A name with a space in it is a digest, which may be missing for other reasons.
    known = dict.fromkeys((name, _owner(flat, name)) for flat in flats for name in flat if " " not in name)
    return [
        flat | {name: flat.get(name) for name, owner in known if owner and owner == _owner(flat, name)}
        for flat in flats
    ]


def _owner(flat: Flat, name: str) -> str | None:
    """The class that has this setting."""
    return flat.get(name.rpartition(".")[0])


def flatten_results(results: dict[str, Any]) -> Flat:
    """All that decided a run, apart from its seed."""
    flat: Flat = {"forks": [fork["at_task"] for fork in results.get("forks", [])]}
    flat |= flatten_parts({part: results["settings"][part] for part in ("model", "data", "trainer")})
    flat |= {name: value for name, value in ADDED_DEFAULTS.items() if name not in flat}
    flat["processes"] = results.get("processes", 1)
    flat |= {f"{name} content": digest for name, digest in results.get("content", {}).items()}
    for number, parent in enumerate(results.get("before_forks", [])):
        flat |= flatten(parent["model"], f"parent{number}")
        flat |= {f"parent{number} {name} content": digest for name, digest in parent["content"].items()}
    if results.get("source_fingerprint"):
        flat["data content"] = results["source_fingerprint"]
    elif summary := results.get("data_summary"):
        flat["data size"] = summary["used"]["tasks"], summary["splits"]["train"]["samples"]
    if flat["data.seed"] == results["seed"]:
        flat["data.seed"] = "the run's"
    seeds = {"model.seed", "data.run", *(f"parent{number}.seed" for number in range(len(flat["forks"])))}
    return {key: value for key, value in flat.items() if key not in seeds}
