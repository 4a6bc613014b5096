"""The panel of `report --x`: a score against a setting, with a line for each method."""

from collections import Counter
from dataclasses import dataclass

from more_itertools import all_equal, all_unique, map_reduce, unique_everseen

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
    metrics = report.comparisons[0].metrics
    axes, y = {metric.key: axis_of(metric) for metric in metrics} | COSTS, y or metrics[0].key
    require_choice("--y", y, axes)
    series = {title: _series(line, setting, axes[y].key) for title, line in _lines(points, setting).items()}
    x_label = x_label or ("samples in memory" if setting == MEMORY else setting.removeprefix("model."))
    panel = Panel(f"{y}-by-{x}", x_label, axes[y], series, "setting")
    require(panel.has_figures, f"--y: these runs have no {y}")
    return panel


def _settings(variant: Variant) -> Flat:
    run = next(iter(variant.runs.values()))
    settings = flatten_results(run) | {"further readout": run.get("readout")}
    if run["kept"] is None:
        return {name: value for name, value in settings.items() if not name.startswith("model.buffer")}
    return settings | {MEMORY: run["kept"]}


def _setting_named(flag: str, varied: list[str]) -> str:
    """The end of a name is enough."""
    require(varied, "--x needs finished runs that differ in a setting")
    found = [flag] if flag in varied else [name for name in varied if name.endswith(f".{flag}")]
    if not found:
        require_choice("--x, among the settings that vary", flag, (name.rpartition(".")[2] for name in varied))
    require(len(found) == 1, f"--x {flag} may be any of {', '.join(found)}")
    return found[0]


def _lines(points: list[Point], setting: str) -> dict[str, list[Point]]:
    """Points make a line if their names differ only in the setting, or else if their other settings are equal."""
    on_axis = SIZES if setting == MEMORY else (setting,)
    for point in points:
        point.name = _name_without(point.name, point, on_axis)
    # A grid of sizes repeats a baseline that reads no buffer.
    points = list(unique_everseen(points, lambda point: (point.name, repr(point.settings))))
    if not all_unique((point.name, point.settings.get(setting)) for point in points):
        for point in points:  # The conditions vary something else.
            point.name = _name_without(f"{point.condition}, {point.name}", point, on_axis)
    counts = Counter(point.name for point in points)

    def line_of(point: Point) -> str:
        if counts[point.name] > 1 or point.settings.get(setting) is None:
            return point.name
        return repr({name: value for name, value in point.settings.items() if name not in (*on_axis, MEMORY)})

    lines = map_reduce(points, line_of).values()
    return {" / ".join(dict.fromkeys(point.name for point in line)): line for line in lines}


def _name_without(title: str, point: Point, settings: tuple[str, ...]) -> str:
    """`ER` for `ER 200`, and for a grid's `ER, buffer.capacity=200`."""
    pieces = [
        piece
        for piece in title.split(", ")
        if "=" not in piece or not any(f".{name}".endswith(f".{piece.split('=')[0]}") for name in settings)
    ]
    values = {str(point.settings.get(name)) for name in settings}
    return " ".join(word for word in ", ".join(pieces).split() if word not in values)


def _series(line: list[Point], setting: str, key: str) -> Series:
    xs = [point.settings.get(setting) for point in line]
    require(all_unique(xs), f"--x: several runs of {line[0].name} have the same {setting}")
    points = zip(xs, (point.variant.estimates[key] for point in line), strict=True)
    if xs == [None] or all(type(x) in (int, float) for x in xs):
        return dict(sorted(points))
    return {str(x): estimate for x, estimate in points}
