"""Reads and checks a sweep file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from cl_replay.common.files import read_yaml
from cl_replay.common.presets import FOLDER, find_config
from cl_replay.errors import require, require_choice
from cl_replay.experiments.grid import Grid, Settings, names_in, point_name, points, require_apart
from cl_replay.settings.type_checks import check_argument

SWEEPS = FOLDER / "sweeps"
MAX_RUNS = 100_000
FIRST_TUNING_SEED = 1000
T = TypeVar("T")


@dataclass
class SweepFile:
    """The keys of a sweep file, with their types and defaults."""

    format: Literal[1] = 1
    base: str | list[str] | None = None
    function: str | None = None
    set: Settings = field(default_factory=dict)
    variants: dict[str, Settings | None] = field(default_factory=dict)
    conditions: dict[str, Settings | None] = field(default_factory=dict)
    seeds: int | list[int] = 0
    baseline: str | None = None
    slurm: Settings = field(default_factory=dict)
    grid: Grid = field(default_factory=dict)
    select: bool | str | Settings = False


@dataclass
class Select:
    """The keys under `select`."""

    metric: str | None = None
    seeds: int | list[int] = 2
    validation: float = 0.1
    """The share of the training data to hold out. With 0, points are chosen on the test set."""


class Sweep:
    """A sweep file, with its grids expanded. It asks for every variant, under every condition, with every seed.

    With `select`, `grids` holds each tuned variant's grid, and `candidates` holds the settings of all their points.
    Without `select`, each point becomes one of the `variants`.

    Args:
        name: The path of a sweep file, or the name of one that ships with the package.
        seeds: The seeds given on the command line, which replace those in the file.
        flags: The command line's flags for every run.
    """

    def __init__(self, name: str, seeds: list[int] | None = None, flags: Sequence[str] = ()) -> None:
        self.path, self.flags = find_config(name, SWEEPS), list(flags)
        self.file = file = _checked(SweepFile, read_yaml(self.path, ("variants", "conditions", "baseline")), name)
        require(file.variants, f"{name} names no variants")
        require(not (file.function and file.base), "a function has no base: give its settings under `set`")
        self.conditions = {name: own or {} for name, own in file.conditions.items()} or {"": {}}
        self.seeds = _seeds(seeds or file.seeds, 0)

        self.variants: dict[str, Settings] = {}
        self.candidates: dict[str, Settings] = {}
        self.grids: dict[str, Grid] = {}
        for variant, written in file.variants.items():
            own = dict(written or {})
            grid = self._grid(variant, own, own.pop("grid", None) or {})
            at_points = {point_name(variant, point): own | point for point in points(grid)}
            if grid and file.select is not False:
                self.variants[variant], self.grids[variant] = own, grid
                self.candidates |= at_points
            else:
                self.variants |= at_points
        self.baseline = file.baseline or next(iter(self.variants))
        require_choice("baseline", self.baseline, self.variants)

        require(self.grids or file.select is False, "select needs a grid to choose from")
        self.select = _select(file.select)
        self.tuning_seeds = _seeds(self.select.seeds, FIRST_TUNING_SEED) if self.grids else []
        require(set(self.seeds).isdisjoint(self.tuning_seeds), "select.seeds must not be among the reported seeds")

    def _grid(self, variant: str, own: Settings, private: Grid) -> Grid:
        """Returns a variant's whole grid.

        Its settings override the file's grid, and its own grid overrides both.
        """
        check_argument(SweepFile, "grid", private)
        decided = names_in(own, *points(private)) | set(own)
        common = {flag: values for flag, values in self.file.grid.items() if not names_in({flag: None}) & decided}
        require_apart(common, own, f"the variant {variant}")
        grid = common | private
        for condition, settings in self.conditions.items():
            require_apart(grid, settings, f"the condition {condition}")
        require_apart(grid, {flag[2:].partition("=")[0]: None for flag in self.flags}, "the command")
        return grid


def _select(given: bool | str | Settings) -> Select:
    if not isinstance(given, dict):
        return Select(given if isinstance(given, str) else None)
    select = _checked(Select, given, "select")
    require(0 <= select.validation < 1, "select.validation is a share, from 0 to below 1")
    return select


def _checked(kind: type[T], given: Any, where: str) -> T:
    """Builds a dataclass from a YAML mapping. A key with no value takes its default, but `select` must have one."""
    require(isinstance(given, dict), f"{where} must hold `key: value` pairs")
    filled = {key: value for key, value in given.items() if value is not None or key == "select"}
    for key, value in filled.items():
        require_choice(where, key, kind.__annotations__)
        check_argument(kind, key, value)
    return kind(**filled)


def _seeds(given: int | list[int], first: int) -> list[int]:
    seeds = range(first, first + given) if isinstance(given, int) else given
    require(0 < len(seeds) <= MAX_RUNS, f"seeds must be a list of numbers, or how many: 1 to {MAX_RUNS:,}")
    valid = {seed for seed in seeds if type(seed) is int and 0 <= seed < 2**32}
    require(len(valid) == len(seeds), f"seeds must differ, and run from 0 to 2^32 - 1: {given}")
    return list(seeds)
