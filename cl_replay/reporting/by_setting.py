"""The panel of `report --x`: a score against a setting, with a line for each method."""

import re
from dataclasses import dataclass
from operator import attrgetter

from more_itertools import all_equal, all_unique, first, map_reduce, unique_everseen

from cl_replay.errors import require, require_choice
from cl_replay.experiments.naming import Flat, flatten_results, varying
from cl_replay.experiments.statistics import COSTS, Report, Variant
from cl_replay.reporting.panels import Panel, Series, axis_of

MEMORY = "memory"
SIZES = (MEMORY, "model.buffer.capacity", "model.buffer.samples", "model.buffer.per_class")


@dataclass
class Point:
    condition: str
    name: str
    variant: Variant
    settings: Flat


def against_setting(report: Report, x: str, y: str | None, x_label: str | None) -> Panel:
    require(all_equal(each.measure for each in report.comparisons), "--x needs runs of one measure")
    points = [Point(each.condition, v.name, v, _settings(v)) for each in report.comparisons for v in each.finished]
    setting = _setting_named(x, varying([point.settings for point in points]))
    axes = {metric.key: axis_of(metric) for metric in report.comparisons[0].metrics} | COSTS
    y = y or first(axes)
    require_choice("--y", y, axes)
    series = {title: _series(line, setting, axes[y].key) for title, line in _lines(points, setting).items()}
    x_label = x_label or ("samples in memory" if setting == MEMORY else setting.removeprefix("model."))
    panel = Panel(f"{y}-by-{x}", x_label, axes[y], series, "setting")
    require(panel.has_figures, f"--y: these runs have no {y}")
    return panel


def _settings(variant: Variant) -> Flat:
    run = first(variant.runs.values())
    settings = flatten_results(run)
    if run["kept"] is None:
        return {name: value for name, value in settings.items() if not name.startswith("model.buffer")}
    return settings | {MEMORY: run["kept"]}


def _setting_named(flag: str, varied: list[str]) -> str:
    """Finds the setting that `--x` names among those that vary. The end of its name is enough."""
    found = [flag] if flag in varied else [name for name in varied if name.endswith(f".{flag}")]
    require(
        len(found) == 1, f"--x {flag} must name just one of the settings that vary: {', '.join(found or varied)}"
    )
    return found[0]


def _lines(points: list[Point], setting: str) -> dict[str, list[Point]]:
    """Groups the points into lines. Points belong to one line if their names differ only in the setting's value."""
    on_axis = SIZES if setting == MEMORY else (setting,)
    for point in points:
        point.name = _name_without(point.name, point, on_axis)
    # A grid of buffer sizes repeats any baseline that never reads its buffer, so keep only one copy.
    points = list(unique_everseen(points, lambda point: (point.name, repr(point.settings))))
    if not all_unique((point.name, point.settings.get(setting)) for point in points):
        for point in points:  # The conditions vary something else.
            point.name = _name_without(f"{point.condition}, {point.name}", point, on_axis)
    return map_reduce(points, attrgetter("name"))


def _name_without(title: str, point: Point, settings: tuple[str, ...]) -> str:
    """Removes a setting's value from a name: `ER 200`, `ER-200` and `ER, buffer.capacity=200` become `ER`."""
    pieces = [
        piece
        for piece in title.split(", ")
        if "=" not in piece or not any(f".{name}".endswith(f".{piece.split('=')[0]}") for name in settings)
    ]
    values = "|".join(re.escape(str(point.settings.get(name))) for name in settings)
    return re.sub(rf"[ -]?(?<![\d.=])({values})(?![\w.])", "", ", ".join(pieces)).strip()


def _series(line: list[Point], setting: str, key: str) -> Series:
    xs = [point.settings.get(setting) for point in line]
    require(all_unique(xs), f"--x: several runs of {line[0].name} have the same {setting}")
    points = zip(xs, (point.variant.estimates[key] for point in line), strict=True)
    if xs == [None] or all(type(x) in (int, float) for x in xs):
        return dict(sorted(points))
    return {str(x): estimate for x, estimate in points}
