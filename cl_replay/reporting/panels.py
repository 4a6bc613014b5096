"""What each plot of a report shows, as numbers. `plots` draws them, and the same go into a CSV file."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from cl_replay.errors import require, require_choice
from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.naming import distinguishing, flatten_results
from cl_replay.experiments.statistics import Comparison, Report, Variant, value
from cl_replay.metric_table import MATRIX, Metric, metric_named

DEVIATION, INTERVAL = "one deviation over seeds", "95% interval"


@dataclass
class Series:
    name: str
    style: int
    """A variant has the same in all plots."""
    x: list[Any]
    """None for a level that holds at every x."""
    samples: list[list[float]]
    """At each x, a value for each seed, in the plot's unit."""

    def points(self, band: str) -> list[tuple[float, float, float]]:
        """Each mean, and the low and the high end of its band."""
        estimates = [Estimate.of(own) for own in self.samples]
        if band == INTERVAL:
            return [(each.mean, each.low, each.high) for each in estimates]
        return [(each.mean, each.mean - each.deviation, each.mean + each.deviation) for each in estimates]


@dataclass
class Panel:
    name: str
    kind: Literal["differences", "curves", "steps", "costs", "setting"]
    x_label: str
    y_label: str
    series: list[Series] = field(default_factory=list)

    @property
    def band(self) -> str:
        return INTERVAL if self.kind == "differences" else DEVIATION


def differences(comparison: Comparison) -> list[Panel]:
    return [panel for metric in _headlines(comparison) if (panel := difference_panel(comparison, metric)).series]


def difference_panel(comparison: Comparison, metric: Metric) -> Panel:
    label = f"{metric.label} minus that of {comparison.baseline}{', in points' * metric.in_percent}"
    panel = Panel(f"{metric.key}-differences", "differences", "", label)
    for variant in paired_variants(comparison):
        [base] = (each for each in comparison.variants if each.name == comparison.baseline)
        gains = [metric.unit * (value(a, metric) - value(b, metric)) for a, b in variant.pairs_with(base)]
        panel.series.append(Series(variant.name, 0, [None], [gains]))
    return panel


def after_tasks(comparison: Comparison) -> list[Panel]:
    panels = []
    for metric in _headlines(comparison):
        panels.append(Panel(f"{metric.key}-after-tasks", "curves", "after task", _label(metric)))
        for style, variant in _finished(comparison):
            runs = list(
                zip(torch.from_numpy(matrices_of(variant, metric.matrix)), variant.runs.values(), strict=True)
            )
            tasks = list(range(len(runs[0][0])))
            values = [[metric.unit * float(metric.of(own[: task + 1], run)) for own, run in runs] for task in tasks]
            panels[-1].series.append(Series(variant.name, style, tasks, values))
    return [panel for panel in panels if panel.series]


def inside_tasks(comparison: Comparison) -> list[Panel]:
    panels = []
    for name, end in (("tasks so far", None), ("old tasks", -1)):
        panels.append(Panel(name.replace(" ", "-"), "steps", "optimizer step", f"mean accuracy on the {name} (%)"))
        for style, variant in _finished(comparison):
            means: dict[int, list[float]] = {}
            for each in (each for run in variant.runs.values() for each in run.get("during", [])):
                if row := each["row"][:end]:
                    means.setdefault(each["step"], []).append(100 * float(np.mean(row)))
            if means:
                panels[-1].series.append(
                    Series(variant.name, style, sorted(means), [means[x] for x in sorted(means)])
                )
    return [panel for panel in panels if panel.series]


def against_costs(comparison: Comparison) -> list[Panel]:
    panels, score = [], comparison.metrics[0]
    for key, label in (("train_flops", "training FLOPs"), ("parameters", "parameters")):
        series = [
            Series(variant.name, style, [variant.estimates[key].mean], [_scores(variant, score)])
            for style, variant in _finished(comparison)
            if variant.estimates[key].mean > 0
        ]
        panels += [Panel(f"{score.key}-by-{key}", "costs", label, _label(score), series)] * bool(series)
    return panels


def against_setting(report: Report, flag: str, key: str | None) -> Panel:
    """A line for each method. A variant that lacks the setting is a level."""
    require(len({each.measure for each in report.comparisons}) == 1, "--x needs runs of one measure")
    metrics = [metric for comparison in report.comparisons for metric in comparison.metrics]
    require_choice("--y", key or metrics[0].key, [metric.key for metric in metrics])
    metric, points = metric_named(key, metrics), list[Any]()
    for comparison in report.comparisons:
        for _, variant in _finished(comparison):
            run = next(iter(variant.runs.values()))
            points.append(
                (comparison.condition, variant, flatten_results(run) | {"memory": sum(run.get("memory", ()))})
            )
    known = list(dict.fromkeys(name for *_, settings in points for name in settings))
    matches = [name for name in known if name == flag] or [name for name in known if name.endswith(f".{flag}")]
    require(len(matches) < 2, f"--x {flag} may be any of {', '.join(matches)}")
    require_choice("--x", name := matches[0] if matches else flag, known)
    require(
        len({repr(own.get(name)) for *_, own in points} - {"None"}) > 1, f"--x: all these runs have the same {name}"
    )
    panel = Panel(f"{metric.key}-by-{flag}", "setting", name.removeprefix("model."), _label(metric))
    for style, (title, own) in enumerate(_lines(points, name).items()):
        xs = [settings.get(name) for *_, settings in own]
        is_numeric = all(type(x) in (int, float) for x in xs)
        order = np.argsort(xs).tolist() if is_numeric else list(range(len(xs)))
        xs = [xs[n] if is_numeric or xs[n] is None else str(xs[n]) for n in order]
        panel.series.append(Series(title, style, xs, [_scores(own[n][1], metric) for n in order]))
    return panel


def _lines(points: list[Any], flag: str) -> dict[str, list[Any]]:
    """Points make a line if their names differ only in the setting, or else if their other settings are equal."""
    lines: dict[Any, list[Any]] = {}
    for condition, variant, settings in points:
        pieces = [each for each in variant.name.split(", ") if not f".{flag}".endswith(f".{each.split('=')[0]}")]
        words = [word for word in ", ".join(pieces).split(" ") if word != str(settings.get(flag))]
        lines.setdefault(" ".join(words), []).append((condition, variant, settings))
    named: dict[str, list[Any]] = {}
    rest: dict[str, Any] = {}
    for title, own in lines.items():
        if len({repr(settings.get(flag)) for *_, settings in own}) < len(
            own
        ):  # The conditions vary something else.
            for point in own:
                named.setdefault(f"{point[0]}: {title}", []).append(point)
        elif len(own) > 1 or own[0][2].get(flag) is None:
            named[title] = own
        else:
            others = {name: x for name, x in own[0][2].items() if name not in (flag, "memory")}
            rest.setdefault(repr(others), (others, []))[1].extend(own)
    for (others, own), differing in zip(
        rest.values(), distinguishing([each for each, _ in rest.values()]), strict=True
    ):
        words = [f"{name.removeprefix('model.')}={x}" for name, x in differing.items() if name != "model.replay"]
        named[own[0][1].name if len(own) == 1 else ", ".join([others.get("model.replay", ""), *words])] = own
    for title, own in named.items():
        values = [settings.get(flag) for *_, settings in own]
        require(len(set(map(repr, values))) == len(own), f"--x: several runs of {title} have the same {flag}")
    return named


def paired_variants(comparison: Comparison) -> list[Variant]:
    return [each for each in comparison.variants if any(gain.count for gain in each.differences.values())]


def matrices_of(variant: Variant, name: str = MATRIX) -> np.ndarray:
    """With NaN for a run that lacks this one."""
    runs = variant.runs.values()
    return np.array([run.get(name) or np.full(np.shape(run[MATRIX]), np.nan) for run in runs], dtype=float)


def _finished(comparison: Comparison) -> list[tuple[int, Variant]]:
    return list(enumerate(variant for variant in comparison.variants if variant.runs))


def _headlines(comparison: Comparison) -> list[Metric]:
    """But for any that no run has, such as forgetting after one task."""
    first, *others = (metric for metric in comparison.metrics if metric.headline)
    return [
        first,
        *(m for m in others if any(not math.isnan(v.estimates[m.key].mean) for v in comparison.variants)),
    ]


def _scores(variant: Variant, metric: Metric) -> list[float]:
    return [metric.unit * value(run, metric) for run in variant.runs.values()]


def _label(metric: Metric) -> str:
    return f"{metric.label} (%)" if metric.in_percent else metric.title or metric.label
