"""The values that a variant tries."""

import itertools
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from cl_replay.errors import require

MAX_POINTS = 1000
Point = dict[str, Any]
WHOLE = ("corruptions", "args")
"""A mapping under such a name is one value: a later one replaces it, and is not merged into it."""


@dataclass
class Grid:
    values: dict[str, list[Any]]
    """The values to try for each flag."""

    def check(self, where: str) -> None:
        for flag, values in self.values.items():
            is_list = isinstance(values, list) and values
            require(is_list, f"{where}: {flag} must list the values to try, such as [0.01, 0.1], not {values!r}")
            require(len(set(map(_text, values))) == len(values), f"{where}: {flag} lists a value twice")
        for flag, values in self.values.items():
            others = Grid({other: each for other, each in self.values.items() if other != flag})
            both = others.shared_with(*({flag: value} for value in values))
            require(not both, f"{where} sets {', '.join(both)} twice: keep one")
        count = math.prod(map(len, self.values.values()))
        require(count <= MAX_POINTS, f"{where} has {count:,} points, and the limit is {MAX_POINTS:,}")

    def shared_with(self, *layers: Point) -> list[str]:
        """The settings that both this grid and one of `layers` give, however each spells them."""
        given = {name for layer in layers for name in _settings(layer)}
        own = {name for flag in self.values for name in self._settings_of(flag)}
        replaced = {name for name in own if name.endswith(WHOLE) and any(x.startswith(f"{name}.") for x in given)}
        return sorted(given & own | replaced)

    def without(self, *layers: Point) -> "Grid":
        """This grid without the flags that `layers` decide."""
        given = {name for layer in layers for name in (*layer, *_settings(layer))}
        decided = [flag for flag in self.values if {flag, _plain(flag)} & given or self._settings_of(flag) <= given]
        return Grid({flag: values for flag, values in self.values.items() if flag not in decided})

    def layers(self) -> list[Point]:
        return [{flag: value} for flag, values in self.values.items() for value in values]

    def _settings_of(self, flag: str) -> set[str]:
        return {name for value in self.values[flag] for name in _settings({flag: value})}

    def points(self) -> list[Point]:
        return [dict(zip(self.values, each, strict=True)) for each in itertools.product(*self.values.values())]

    def label(self, point: Point) -> str:
        return ", ".join(f"{flag.removeprefix('model.')}={_text(value)}" for flag, value in point.items())

    def name(self, variant: str, point: Point) -> str:
        return f"{variant}, {self.label(point)}" if point else variant

    def edges(self, point: Point) -> dict[str, str]:
        """The flags whose number is the `lowest` or the `highest` tried. Nothing lies below a lowest of 0."""
        found = {}
        for flag, values in self.values.items():
            numbers = [value for value in values if type(value) in (int, float)]
            if len(numbers) < 2 or type(point[flag]) not in (int, float):
                continue
            if point[flag] == max(numbers):
                found[flag] = "highest"
            elif point[flag] == min(numbers) != 0:
                found[flag] = "lowest"
        return found


def list_hint(message: str, settings: Point) -> str:
    """A hint for the parser's complaint about a setting, where a list and a grid may have been mixed up."""
    flag, _, problem = message.partition(": ")
    if isinstance(settings.get(flag), list) and f"Got value: {settings[flag]}" in problem:
        return ". To try several values, list them under `grid`"
    if flag in settings and "expected collections.abc.Sequence" in problem:
        return ". This setting is a list, so in a `grid` it takes a list of lists, such as [[32], [64]]"
    return ""


def _settings(layer: Mapping[Any, Any], above: str = "") -> set[str]:
    """The dotted name of each single value, whether it is written dotted, nested, under `init_args` or as JSON."""
    names = set()
    for key, value in layer.items():
        name = _plain(f"{above}.{key}")
        with suppress(yaml.YAMLError):  # The parser will say so.
            value = yaml.safe_load(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
        if not isinstance(value, dict) or name.endswith(WHOLE):
            names.add(name)
        if isinstance(value, dict):
            names |= _settings(value, name)
    return names


def _plain(flag: str) -> str:
    return ".".join(part for part in flag.rstrip("+").split(".") if part not in ("", "init_args", "class_path"))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
