"""The panel of `report --x`: a score against a setting, with a line for each method."""

import itertools
import math
import re
from dataclasses import dataclass

from cl_replay.errors import require, require_choice
from cl_replay.experiments.naming import Flat, distinguishing, flatten_results
from cl_replay.experiments.statistics import Report, Variant
from cl_replay.metric_table import metric_named
from cl_replay.reporting.columns import COST_COLUMNS
from cl_replay.reporting.panels import Panel, Series, axis_label, finished, scores_of

MEMORY = "memory"
SIZES = (MEMORY, "model.buffer.capacity", "model.buffer.samples", "model.buffer.per_class")


@dataclass
class Point:
    condition: str
    variant: Variant
    settings: Flat


def against_setting(report: Report, flag: str, key: str | None, x_label: str | None = None) -> Panel:
    """A variant that lacks the setting is a level."""
    require(len({each.measure for each in report.comparisons}) == 1, "--x needs runs of one measure")
    points = [
        Point(each.condition, variant, _settings(variant))
        for each in report.comparisons
        for _, variant in finished(each)
    ]
    require(points, "there is nothing to plot, since no run has finished")
    name = _setting_named(flag, points)
    key, y_label, values = _values(report, key, points)
    x_label = x_label or ("samples in memory" if name == MEMORY else name.removeprefix("model."))
    panel = Panel(f"{key}-by-{flag}", "setting", x_label, y_label)
    for style, (title, line) in enumerate(_lines(points, name).items()):
        if all(type(point.settings.get(name)) in (int, float) for point in line):
            line = sorted(line, key=lambda point: point.settings[name])
            xs = [point.settings[name] for point in line]
        else:
            xs = [
                None if len(line) == 1 and x is None else str(x)
                for x in (point.settings.get(name) for point in line)
            ]
        panel.series.append(Series(title, style, xs, [values[id(point)] for point in line]))
    return panel


def _settings(variant: Variant) -> Flat:
    run = next(iter(variant.runs.values()))
    settings = flatten_results(run)
    if run.get(MEMORY, []) is None:  # Nothing read its buffer.
        return {name: value for name, value in settings.items() if not name.startswith("model.buffer")}
    return settings | {MEMORY: sum(run.get(MEMORY, []))}


def _setting_named(flag: str, points: list[Point]) -> str:
    known = list(dict.fromkeys(name for point in points for name in point.settings))
    varied = [name for name in known if len({repr(point.settings.get(name)) for point in points} - {"None"}) > 1]
    matches = [name for name in known if name == flag] or [name for name in known if name.endswith(f".{flag}")]
    if not matches:
        require(varied, "--x: these runs differ in no setting")
        require_choice("--x", flag, dict.fromkeys(name.rpartition(".")[2] for name in varied))
    found = [name for name in matches if name in varied]
    require(found, f"--x: all these runs have the same {' and '.join(matches)}")
    require(len(found) == 1, f"--x {flag} may be any of {', '.join(found)}")
    return found[0]


def _values(report: Report, key: str | None, points: list[Point]) -> tuple[str, str, dict[int, list[float]]]:
    """The key and the label of what is plotted, and for each point its value on each seed."""
    metrics = [metric for comparison in report.comparisons for metric in comparison.metrics]
    key = key or metrics[0].key
    require_choice("--y", key, dict.fromkeys([*(metric.key for metric in metrics), *COST_COLUMNS]))
    if key in COST_COLUMNS and all(metric.key != key for metric in metrics):
        label, field, unit = COST_COLUMNS[key]
        values = [
            [math.nan if run.get(field) is None else run[field] / unit for run in point.variant.runs.values()]
            for point in points
        ]
    else:
        metric = metric_named(key, metrics)
        label, values = axis_label(metric), [scores_of(point.variant, metric) for point in points]
    require(not all(math.isnan(x) for own in values for x in own), f"--y: these runs have no {key}")
    return key, label, dict(zip(map(id, points), values, strict=True))


def _lines(points: list[Point], flag: str) -> dict[str, list[Point]]:
    """Points make a line if their names differ only in the setting, or else if their other settings are equal."""
    flags = SIZES if flag == MEMORY else (flag,)
    by_name: dict[str, list[Point]] = {}
    for point in points:
        own = by_name.setdefault(_name_without(point, flags), [])
        # A grid of sizes repeats a baseline that reads no buffer.
        if not any(each.settings == point.settings and flag not in each.settings for each in own):
            own.append(point)
    lines: dict[str, list[Point]] = {}
    rest: dict[str, list[Point]] = {}
    for title, own in by_name.items():
        if not _has_one_point_at_each(own, flag):  # The conditions vary something else.
            for point in own:
                lines.setdefault(f"{point.condition}: {title}", []).append(point)
        elif len(own) > 1 or own[0].settings.get(flag) is None:
            lines[title] = own
        else:
            rest.setdefault(repr(_others(own[0], flags)), []).extend(own)
    starts = [_shared_start([point.variant.name for point in own]) for own in rest.values()]
    differences = distinguishing([_others(own[0], flags) for own in rest.values()])
    for own, start, differing in zip(rest.values(), starts, differences, strict=True):
        words = [f"{name.removeprefix('model.')}={x}" for name, x in differing.items() if name != "model.replay"]
        by_settings = ", ".join([own[0].settings.get("model.replay", ""), *words])
        titles = [start * (starts.count(start) == 1), by_settings, " / ".join(point.variant.name for point in own)]
        lines[next(title for title in titles if title and title not in lines)] = own
    for title, own in lines.items():
        require(_has_one_point_at_each(own, flag), f"--x: several runs of {title} have the same {flag}")
    return lines


def _has_one_point_at_each(points: list[Point], flag: str) -> bool:
    return len({repr(point.settings.get(flag)) for point in points}) == len(points)


def _others(point: Point, flags: tuple[str, ...]) -> Flat:
    return {name: value for name, value in point.settings.items() if name not in (*flags, MEMORY)}


def _name_without(point: Point, flags: tuple[str, ...]) -> str:
    """`ER` of `ER 200`, and of a grid's `ER, buffer.capacity=200`."""
    pieces = [
        piece
        for piece in point.variant.name.split(", ")
        if "=" not in piece or not any(f".{flag}".endswith(f".{piece.split('=')[0]}") for flag in flags)
    ]
    values = {str(point.settings[flag]) for flag in flags if point.settings.get(flag) is not None}
    return " ".join(word for word in ", ".join(pieces).split(" ") if word not in values)


def _shared_start(names: list[str]) -> str:
    """`LwF` of `LwF-2` and `LwF-20`. No word or number is cut."""
    columns = zip(*(re.findall(r"[^\W\d_]+|[\d.]+|.", name) for name in names), strict=False)
    start = "".join(own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, columns))
    return start if len(names) == 1 else start.rstrip(" -_([,:=")
