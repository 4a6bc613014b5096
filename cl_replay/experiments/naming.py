"""Telling runs apart by the settings in which they differ."""

import re
from collections.abc import Sequence
from typing import Any

from more_itertools import all_equal

from cl_replay.migrations import ADDED_DEFAULTS

Flat = dict[str, Any]
OWN_CODE = "own code"
"""Stands for the model's class in the results of a `Scorecard`, whose settings do not name one."""
WHOLE = ("corruptions", "args")
"""A dict under a name with such an ending counts as a single value, and is not split into settings."""


def full_name(*parts: str) -> str:
    """Joins the names of a sweep, a condition, a variant and so on. Empty ones are left out."""
    return " / ".join(filter(None, parts))


def flatten(value: Any, name: str = "") -> Flat:
    """Turns nested settings into one dict, keyed by the dotted names of their flags. A class becomes its name."""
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
    """For each run, the settings to which some other run gives a different value."""
    names = varying(flats)
    return [{name: value for name, value in flat.items() if name in names} for flat in flats]


def with_added_settings(flats: Sequence[Flat]) -> list[Flat]:
    """Fills in None for each setting that a run lacks, if another run has it for the same class.

    Such a setting was added to the class later, and None means what the class did before.
    """
    # A name with a space in it belongs to a digest, which may be missing for other reasons.
    known = dict.fromkeys((name, _owner(flat, name)) for flat in flats for name in flat if " " not in name)
    return [
        flat | {name: flat.get(name) for name, owner in known if owner and owner == _owner(flat, name)}
        for flat in flats
    ]


def with_own_settings(flats: Sequence[Flat], differing: list[Flat]) -> list[Flat]:
    """Adds the settings that tell apart runs of a user's own code which would otherwise get the same name.

    Such runs can record different sets of settings, so one may differ from another only by having a setting.
    """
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
    """Everything that decided a run's result apart from its seed, as one flat dict."""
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
