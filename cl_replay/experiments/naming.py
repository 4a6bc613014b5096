"""Telling runs apart by the settings in which they differ."""

import re
from collections.abc import Sequence
from typing import Any

from more_itertools import all_equal

from cl_replay.migrations import ADDED_DEFAULTS

Flat = dict[str, Any]
OWN_CODE = "own code"
"""In place of the module's class, which the settings of a `Scorecard` do not name."""
WHOLE = ("corruptions", "args")
"""A mapping under such a name is one value: a later one replaces it, and is not merged into it."""


def full_name(*parts: str) -> str:
    """Joins the names of a sweep, a condition, a variant and so on. Empty ones are left out."""
    return " / ".join(filter(None, parts))


def flatten(value: Any, name: str = "") -> Flat:
    """Described settings or a config, by the dotted names of their flags. A class is given by its name."""
    match value:
        case {"class_path": path}:
            return {name: re.sub(r"^cl_replay\.(.*\.)?", "", path)} | flatten(value.get("init_args") or {}, name)
        case [{"class_path": _}, *_]:
            flat = flatten(dict(enumerate(value)), name)
            return {name: " + ".join(str(flat.pop(f"{name}.{n}", "?")) for n in range(len(value)))} | flat
        case dict() if "object" not in value and not name.endswith(WHOLE):
            parts = (flatten(item, f"{name}.{part}".lstrip(".")) for part, item in value.items())
            return {key: x for part in parts for key, x in part.items()}
    return {name: value}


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


def with_own_settings(flats: Sequence[Flat], differing: list[Flat]) -> list[Flat]:
    """Adds to `differing` what a run of a user's own code has set, and a run that would share its name has not."""
    found = []
    for flat, own in zip(flats, differing, strict=True):
        namesakes = [other for other, theirs in zip(flats, differing, strict=True) if theirs == own]
        further = [name for name in flat if " content" not in name and any(name not in x for x in namesakes)]
        outermost = {name: flat[name] for name in further if name.rpartition(".")[0] not in further}
        found.append(own | outermost if flat["model"] == OWN_CODE else own)
    return found


def _owner(flat: Flat, name: str) -> str | None:
    """The class that has this setting."""
    return flat.get(name.rpartition(".")[0])


def flatten_results(results: dict[str, Any]) -> Flat:
    """All that decided a run, apart from its seed."""
    flat: Flat = {
        "forks": [fork["at_task"] for fork in results.get("forks", [])],
        "model": OWN_CODE,
        "processes": results.get("processes", 1),
        **ADDED_DEFAULTS,
        **flatten(results["settings"]),
    }
    flat |= {f"{name} content": digest for name, digest in results.get("content", {}).items()}
    for number, parent in enumerate(results.get("before_forks", [])):
        flat |= flatten(parent["model"], f"parent{number}")
        flat |= {f"parent{number} {name} content": digest for name, digest in parent["content"].items()}
    if fingerprint := results.get("source_fingerprint"):
        flat["data content"] = fingerprint
    elif summary := results.get("data_summary"):
        flat["data size"] = summary["used"]["tasks"], summary["splits"]["train"]["samples"]
    if flat["data.seed"] == results["seed"]:
        flat["data.seed"] = "the run's"
    return {name: x for name, x in flat.items() if not re.fullmatch(r"(model|parent\d+)\.seed|data\.run", name)}
