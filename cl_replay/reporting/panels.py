"""What each plot of a report shows, as numbers. `plots` draws them, and the same go into a CSV file."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.statistics import Comparison, Variant, value
from cl_replay.metric_table import MATRIX, Metric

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
        panels.append(Panel(f"{metric.key}-after-tasks", "curves", "after task", axis_label(metric)))
        for style, variant in finished(comparison):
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
        for style, variant in finished(comparison):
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
            Series(variant.name, style, [variant.estimates[key].mean], [scores_of(variant, score)])
            for style, variant in finished(comparison)
            if variant.estimates[key].mean > 0
        ]
        if len({each.x[0] for each in series}) > 1:
            panels.append(Panel(f"{score.key}-by-{key}", "costs", label, axis_label(score), series))
    return panels


def paired_variants(comparison: Comparison) -> list[Variant]:
    return [each for each in comparison.variants if any(gain.count for gain in each.differences.values())]


def matrices_of(variant: Variant, name: str = MATRIX) -> np.ndarray:
    """With NaN for a run that lacks this one."""
    runs = variant.runs.values()
    return np.array([run.get(name) or np.full(np.shape(run[MATRIX]), np.nan) for run in runs], dtype=float)


def finished(comparison: Comparison) -> list[tuple[int, Variant]]:
    return list(enumerate(variant for variant in comparison.variants if variant.runs))


def _headlines(comparison: Comparison) -> list[Metric]:
    """But for any that no run has, such as forgetting after one task."""
    first, *others = (metric for metric in comparison.metrics if metric.headline)
    return [
        first,
        *(m for m in others if any(not math.isnan(v.estimates[m.key].mean) for v in comparison.variants)),
    ]


def scores_of(variant: Variant, metric: Metric) -> list[float]:
    return [metric.unit * value(run, metric) for run in variant.runs.values()]


def axis_label(metric: Metric) -> str:
    return f"{metric.label} (%)" if metric.in_percent else metric.title or metric.label
