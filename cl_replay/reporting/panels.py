"""The numbers behind each plot of a report. `plots` draws them, and also writes them as CSV."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from more_itertools import flatten, map_reduce

from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.statistics import COSTS, Comparison, Quantity
from cl_replay.results.file import Results
from cl_replay.results.metric_table import NEXT, Metric

Points = list[tuple[int, Any]]
Series = dict[Any, Estimate]
"""Maps each x to an estimate. The x None stands for a horizontal line."""


@dataclass
class Panel:
    name: str
    x_label: str
    y: Quantity
    series: dict[str, Series]
    """The series by name. A variant with no data has an empty one, so that it keeps its colour in every plot."""
    kind: Literal["lines", "differences", "setting"] = "lines"
    condition: str = ""

    @property
    def band(self) -> str:
        return "95% interval" if self.kind == "differences" else "one deviation over seeds"

    def point(self, estimate: Estimate) -> np.ndarray:
        """The mean, and the low and the high end of its band, in the plot's unit."""
        width = estimate.margin if self.kind == "differences" else estimate.deviation
        return self.y.unit * np.array([estimate.mean, estimate.mean - width, estimate.mean + width])

    @property
    def has_figures(self) -> bool:
        return any(not math.isnan(estimate.mean) for series in self.series.values() for estimate in series.values())


def panels_of(comparison: Comparison) -> list[Panel]:
    """All the panels that have something to show."""
    headlines = [metric for metric in comparison.metrics if metric.headline]
    panels = [
        *(differences(comparison, metric) for metric in headlines),
        _before_tasks(comparison),
        *(_after_tasks(comparison, metric) for metric in headlines if metric != NEXT),
        _inside_tasks(comparison, "tasks so far", None),
        _inside_tasks(comparison, "old tasks", -1),
        _against_cost(comparison, COSTS["flops"]),
        _against_cost(comparison, COSTS["parameters"]),
    ]
    return [replace(panel, condition=comparison.condition) for panel in panels if panel.has_figures]


def axis_of(metric: Metric) -> Quantity:
    return Quantity(
        metric.key, f"{metric.label} (%)" if metric.in_percent else metric.title or metric.label, metric.unit
    )


def differences(comparison: Comparison, metric: Metric) -> Panel:
    label = f"{metric.label} minus that of {comparison.baseline}{', in points' if metric.in_percent else ''}"
    series = {v.name: {None: gain} for v in comparison.variants if (gain := v.differences[metric.key]).values}
    return Panel(f"{metric.key}-differences", "", Quantity(metric.key, label, metric.unit), series, "differences")


def _before_tasks(comparison: Comparison) -> Panel:
    def points(run: Results) -> Points:
        return [(task, x) for task, x in enumerate(run.get("next_accuracies", ())) if x is not None]

    y = Quantity(NEXT.key, "accuracy before training on it (%)", 100)
    return Panel(f"{NEXT.key}-by-task", "task", y, _curves(comparison, points))


def _after_tasks(comparison: Comparison, metric: Metric) -> Panel:
    def points(run: Results) -> Points:
        matrix = torch.from_numpy(np.array(run.get(metric.matrix, []), dtype=float))
        return [(task, float(metric.of(matrix[: task + 1], run))) for task in range(len(matrix))]

    return Panel(f"{metric.key}-after-tasks", "after task", axis_of(metric), _curves(comparison, points))


def _inside_tasks(comparison: Comparison, tasks: str, end: int | None) -> Panel:
    def points(run: Results) -> Points:
        return [(each["step"], np.mean(row)) for each in run.get("during", []) if (row := each["row"][:end])]

    y = Quantity("during", f"mean accuracy on the {tasks} (%)", 100)
    return Panel(tasks, "optimizer step", y, _curves(comparison, points))


def _curves(comparison: Comparison, points: Callable[[Results], Points]) -> dict[str, Series]:
    """For each variant, the estimate over its runs at each x."""
    curves = {}
    for variant in comparison.finished:
        values = map_reduce(flatten(map(points, variant.runs.values())), itemgetter(0), itemgetter(1))
        curves[variant.name] = {x: Estimate.of(values[x]) for x in sorted(values)}
    return curves


def _against_cost(comparison: Comparison, cost: Quantity) -> Panel:
    """Plots each variant's score against a cost. The panel is empty if all variants cost the same."""
    score, series = axis_of(comparison.metrics[0]), {}
    for variant in comparison.finished:
        x = cost.unit * variant.estimates[cost.key].mean
        series[variant.name] = {x: variant.estimates[score.key]} if x > 0 else {}
    varies = len(set().union(*series.values())) > 1
    return Panel(f"{score.key}-by-{cost.key}", cost.label, score, series if varies else {})
