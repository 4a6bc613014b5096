"""Grids of values to try, and checks that they do not conflict with a sweep's other settings."""

import itertools
import json
import math
import re
from typing import Any

from cl_replay.errors import require
from cl_replay.experiments.naming import WHOLE

MAX_POINTS = 1000
Settings = dict[str, Any]
"""Maps flags to their values. One point of a grid has this form too."""
Grid = dict[str, list[Any]]
"""The values to try for each flag."""


def points(grid: Grid) -> list[Settings]:
    """Every combination of the values. An empty grid has one point, which sets nothing."""
    for flag, values in grid.items():
        require(0 < len(set(map(as_text, values))) == len(values), f"grid: {flag} must list each value once")
    count = math.prod(map(len, grid.values()))
    require(count <= MAX_POINTS, f"a grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def label(point: Settings) -> str:
    return ", ".join(f"{flag.removeprefix('model.')}={as_text(value)}" for flag, value in point.items())


def point_name(variant: str, point: Settings) -> str:
    return f"{variant}, {label(point)}" if point else variant


def edges(grid: Grid, point: Settings) -> dict[str, str]:
    """Finds the flags whose chosen value is the `lowest` or `highest` in the grid.

    A lowest value of 0 is ignored.
    """
    found = {}
    for flag, chosen in point.items():
        match sorted(value for value in grid[flag] if type(value) in (int, float)):
            case [_, *_, highest] if chosen == highest:
                found[flag] = "highest"
            case [lowest, _, *_] if chosen == lowest != 0:
                found[flag] = "lowest"
    return found


def names_in(*layers: Settings, above: str = "") -> set[str]:
    """The name of each single setting, whether it is written dotted, nested or under `init_args`."""
    names = set()
    for layer in layers:
        for key, value in layer.items():
            name = re.sub(r"\.(init_args|class_path)\b|^\.", "", f"{above}.{key}")
            names |= names_in(value, above=name) if isinstance(value, dict) and not name.endswith(WHOLE) else {name}
    return names


def require_apart(grid: Grid, rival: Settings, who: str) -> None:
    both = names_in(*points(grid)) & names_in(rival)
    require(not both, f"both {who} and a grid set {', '.join(sorted(both))}, so one would be ignored: keep one")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
