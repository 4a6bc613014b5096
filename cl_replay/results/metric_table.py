"""Defines each metric's key, label and formula, for results, loggers, reports and W&B.

`R[t][i]` is the accuracy or the error on task `i` after task `t`. A formula takes that matrix as a tensor, with a
row for each finished task, and returns NaN where it is undefined. This module does not import torch, so that
reports start faster.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np
from more_itertools import flatten, nth

from cl_replay.errors import require

if TYPE_CHECKING:
    from torch import Tensor

MATRIX, TASK_IL_MATRIX, TOP5_MATRIX = "matrix", "matrix_task_il", "matrix_top5"
NAMED_METRICS = {
    "top5": "top-5 ACC",
    "macro_f1": "macro F1",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
}


def average_accuracy(matrix: "Tensor") -> "Tensor":
    """The mean of `R[T][i]` over `i <= T`. Tasks weigh the same, whatever their sizes."""
    return matrix[-1, : len(matrix)].mean()


def incremental_accuracy(matrix: "Tensor") -> "Tensor":
    """The mean of ACC after each task, the first included."""
    return incremental_pooled_accuracy(matrix, [1] * len(matrix))


def pooled_accuracy(matrix: "Tensor", test_sizes: Sequence[int]) -> "Tensor":
    """The accuracy over all test samples of the tasks so far."""
    return _pooled_after_each_task(matrix, test_sizes)[-1]


def incremental_pooled_accuracy(matrix: "Tensor", test_sizes: Sequence[int]) -> "Tensor":
    """The mean of pooled accuracy after each task, the first included."""
    return _pooled_after_each_task(matrix, test_sizes).mean()


def _pooled_after_each_task(matrix: "Tensor", test_sizes: Sequence[int]) -> "Tensor":
    sizes = matrix.new_tensor(test_sizes[: len(matrix)])
    return (matrix[:, : len(matrix)].tril() * sizes).sum(1) / sizes.cumsum(0)


def backward_transfer(matrix: "Tensor") -> "Tensor":
    """The mean of `R[k][t] - R[t][t]` over all pairs `t < k`."""
    later, task = np.tril_indices(len(matrix), -1)
    return (matrix[later, task] - matrix[task, task]).mean()


def final_backward_transfer(matrix: "Tensor") -> "Tensor":
    """The mean of `R[T][t] - R[t][t]` over `t < T`."""
    return (matrix[-1, : len(matrix) - 1] - matrix.diagonal()[:-1]).mean()


def forgetting(matrix: "Tensor") -> "Tensor":
    """The mean over `t < T` of `max(R[k][t] for t <= k < T) - R[T][t]`."""
    drops = [matrix[task:-1, task].max() - matrix[-1, task] for task in range(len(matrix) - 1)]
    return matrix.new_tensor(drops).mean()


def forward_transfer(matrix: "Tensor", untrained: Sequence[float]) -> "Tensor":
    """The mean of `R[t - 1][t] - untrained[t]` over `0 < t <= T`."""
    return (matrix[:-1].diagonal(1) - matrix.new_tensor(untrained[1 : len(matrix)])).mean()


def next_accuracy(matrix: "Tensor", next_accuracies: Sequence[float | None]) -> "Tensor":
    """The mean accuracy on each task just before it was trained, over the tasks for which that was measured."""
    return matrix.new_tensor([x for x in next_accuracies[: len(matrix)] if x is not None]).mean()


def anytime_accuracy(matrix: "Tensor", during: Sequence[dict[str, Any]]) -> "Tensor":
    """The mean, over the evaluations inside tasks, of the mean accuracy on the tasks so far."""
    return matrix.new_tensor([np.mean(each["row"]) for each in during if each["task"] < len(matrix)]).mean()


def stability_gap(matrix: "Tensor", during: Sequence[dict[str, Any]]) -> "Tensor":
    """The furthest that the old tasks' mean accuracy falls, inside a task, below what it was before that task."""
    dips = [
        float(matrix[each["task"] - 1, : each["task"]].mean()) - np.mean(each["row"][:-1])
        for each in during
        if 0 < each["task"] < len(matrix)
    ]
    return matrix.new_tensor(np.max([0.0, *dips]) if dips else math.nan)


def just_learned(matrix: "Tensor") -> "Tensor":
    """The mean of `R[t][t]`, which is each task's value right after it was learned."""
    return matrix.diagonal().mean()


def latest(matrix: "Tensor") -> "Tensor":
    """The last entry of the diagonal, for a matrix whose diagonal holds the value over all test samples so far."""
    return matrix.diagonal()[-1]


@dataclass(frozen=True)
class Metric:
    """One metric: its key in the results, its label in tables, its formula, and where it is shown."""

    key: str
    label: str
    formula: Callable[..., "Tensor"]
    title: str = ""
    """The title of its plot, if that is to differ from the label."""
    matrix: str = MATRIX
    """The field of the results that holds the matrix for the formula."""
    also_takes: str | None = None
    """A further field of the results that the formula takes."""
    only_in: str | None = None
    """The scenario in which it exists, or None if it exists in all."""
    shown_in: str | None = None
    """If set, tables and dashboards show it only in this scenario. Files and loggers always have it."""
    headline: bool = False
    """Whether reports give its paired difference and its curve."""
    of_last_row: bool = False
    """Whether it needs only the last row of the matrix, so that `cl-replay test` can compute it."""
    stored: bool = True
    """Whether `results.json` holds it. If not, reports compute it from the matrix."""
    on_request: str | None = None
    """The name that must be in `model.metrics` for a run to have it."""
    sign: int = 1
    """-1 if lower is better."""
    in_percent: bool = True

    def exists_in(self, scenario: str | None) -> bool:
        return self.only_in in (None, scenario)

    def is_shown_in(self, scenario: str | None) -> bool:
        return self.exists_in(scenario) and self.shown_in in (None, scenario)

    def of(self, matrix: "Tensor", facts: dict[str, Any]) -> "Tensor":
        if not self.also_takes:
            return self.formula(matrix)
        fact = facts.get(self.also_takes)
        return self.formula(matrix, fact) if fact else matrix.new_tensor(math.nan)

    @property
    def unit(self) -> int:
        return 100 if self.in_percent else 1

    def format(self, value: float | None, sign: str = "") -> str:
        if value is None or math.isnan(value):
            return "-"
        return f"{100 * value:{sign}z.2f}" if self.in_percent else f"{value:{sign}z.4f}"


def _oriented(formula: Callable[..., "Tensor"], sign: int) -> Callable[..., "Tensor"]:
    """Adapts a formula so that negative transfer and positive forgetting mean worse, even if lower is better."""
    return lambda matrix, *others: formula(sign * matrix, *([sign * x for x in each] for each in others))


def own_metrics(measure: str, higher_is_better: bool) -> list[Metric]:
    """Returns the metrics of a `Scorecard` whose measure is not accuracy."""
    sign, metric = 1 if higher_is_better else -1, partial(Metric, in_percent=False)
    return [
        metric(measure, measure, average_accuracy, headline=True, sign=sign),
        metric("forgetting", "forgetting", _oriented(forgetting, sign), headline=True, sign=-1),
        metric("bwt", "BWT", _oriented(backward_transfer, sign)),
        metric("bwt_final", "final BWT", _oriented(final_backward_transfer, sign)),
        metric("fwt", "FWT", _oriented(forward_transfer, sign), also_takes="untrained"),
        replace(JUST_LEARNED, sign=sign, in_percent=False),
    ]


def _further_measure(name: str, higher_is_better: bool) -> list[Metric]:
    """Returns the final mean and the forgetting of one of a `Scorecard`'s measures other than the first."""
    score, lost, *_ = own_metrics(name, higher_is_better)
    lost = replace(lost, key=f"{name}_forgetting", label=f"forgetting of {name}", headline=False)
    return [replace(each, matrix=f"matrix_{name}", in_percent=name == "accuracy") for each in (score, lost)]


def watched_metrics(name: str, score: Metric, field: str) -> list[Metric]:
    """Returns the metrics of a set that is never trained on: its latest score, and its change since the start."""

    def now(matrix: "Tensor", watched: dict[str, list[float | None]]) -> "Tensor":
        # The scores begin with the one before the first task.
        value = nth(watched.get(name, []), len(matrix))
        return matrix.new_tensor(math.nan if value is None else value)

    def change(matrix: "Tensor", watched: dict[str, list[float | None]]) -> "Tensor":
        return now(matrix, watched) - now(matrix[:0], watched)

    key, label = f"{score.key}_{name}", f"{name} {score.label}"
    metric = partial(Metric, also_takes=field, sign=score.sign, in_percent=score.in_percent)
    return [metric(key, label, now, headline=True), metric(f"{key}_change", f"change of {label}", change)]


def _on_request(name: str, higher_is_better: bool) -> list[Metric]:
    """Returns the metrics for one name in `model.metrics`: its final value and its backward transfer."""
    label, matrix, sign = NAMED_METRICS.get(name, name), f"matrix_{name}", 1 if higher_is_better else -1
    metric = partial(Metric, matrix=matrix, on_request=name, sign=sign, in_percent=name in NAMED_METRICS)
    final = partial(metric, of_last_row=True)
    transfer = metric(f"{name}_bwt", f"BWT of {label}", _oriented(backward_transfer, sign), sign=1)
    if name == "top5":
        pooled = final("top5_pooled", f"pooled {label}", pooled_accuracy, also_takes="test_sizes")
        return [final(name, label, average_accuracy, headline=True), pooled, transfer]
    # A mean over tasks would miss the false alarms that one task's classes raise on another's samples.
    return [final(name, label, latest, matrix=f"{matrix}_so_far", headline=True), transfer]


NEXT = Metric("acc_next", "next ACC", next_accuracy, "Next ACC", also_takes="next_accuracies", headline=True)
JUST_LEARNED = Metric("just_learned", "just learned", just_learned, stored=False)
METRICS = {
    "accuracy": (
        Metric("acc", "ACC", average_accuracy, headline=True, of_last_row=True),
        Metric(
            "acc_task_il", "task-IL ACC", average_accuracy, matrix=TASK_IL_MATRIX, only_in="class", of_last_row=True
        ),
        Metric("acc_incremental", "incremental ACC", incremental_accuracy, shown_in="class"),
        Metric(
            "acc_pooled", "pooled ACC", pooled_accuracy, also_takes="test_sizes", shown_in="class", of_last_row=True
        ),
        Metric(
            "acc_incremental_pooled",
            "incremental pooled ACC",
            incremental_pooled_accuracy,
            also_takes="test_sizes",
            shown_in="class",
        ),
        Metric("bwt", "BWT", backward_transfer, headline=True),
        Metric("bwt_final", "final BWT", final_backward_transfer, "Final BWT"),
        Metric("forgetting", "forgetting", forgetting, "Forgetting", sign=-1),
        Metric("fwt", "FWT", forward_transfer, also_takes="untrained", only_in="domain"),
        Metric("acc_anytime", "anytime ACC", anytime_accuracy, also_takes="during"),
        Metric("stability_gap", "stability gap", stability_gap, also_takes="during", sign=-1),
        NEXT,
        JUST_LEARNED,
    ),
    "error": (
        Metric(
            "generalization",
            "G",
            average_accuracy,
            "Generalization error G",
            headline=True,
            of_last_row=True,
            sign=-1,
            in_percent=False,
        ),
        Metric(
            "forgetting", "F", final_backward_transfer, "Forgetting F", headline=True, sign=-1, in_percent=False
        ),
        replace(JUST_LEARNED, sign=-1, in_percent=False),
    ),
}


def metrics_for(measure: str, asked: Mapping[str, bool]) -> list[Metric]:
    """Returns all metrics of a measure, with the run's main score first.

    `asked` maps each name in `model.metrics` to whether higher is better.
    """
    return [*METRICS[measure], *flatten(starmap(_on_request, asked.items()))]


def metrics_of(runs: Sequence[dict[str, Any]]) -> list[Metric]:
    """Returns the metrics that any of these runs can have, starting with the one by which they are ranked.

    The runs must all have the same measure.
    """
    asked = {name: is_higher for run in runs for name, is_higher in run.get("further_metrics", {}).items()}
    first: dict[str, Any] = runs[0] if runs else {"measure": "accuracy"}
    match first:
        case {"measure": measure, "higher_is_better": is_higher}:
            metrics = own_metrics(measure, is_higher)
        case {"measure": measure}:
            require(measure in METRICS, f"results of the measure {measure!r} must say higher_is_better")
            metrics = metrics_for(measure, asked)
            has_next = [run for run in runs if run.get(NEXT.key) is not None]
            if any(run.get("looks_forward") for run in has_next):
                metrics.sort(key=NEXT.__ne__)
            elif not has_next:
                metrics = [metric for metric in metrics if metric != NEXT]
    scores = {"watched": metrics[0]}
    for name, is_higher in {name: x for run in runs for name, x in run.get("further_measures", {}).items()}.items():
        metrics += (further := _further_measure(name, is_higher))
        scores[f"watched_{name}"] = further[0]
    for field, score in scores.items():
        for name in dict.fromkeys(name for run in runs for name in run.get(field, ())):
            metrics += watched_metrics(name, score, field)
    return metrics


def stored_metrics(
    measure: str, scenario: str | None, anytime: bool = False, asked: Mapping[str, bool] = {}
) -> list[Metric]:
    """Returns the metrics that a run writes. Those measured inside tasks are included only with `anytime`."""
    metrics = [metric for metric in metrics_for(measure, asked) if metric.stored and metric.exists_in(scenario)]
    return [metric for metric in metrics if anytime or metric.also_takes != "during"]


def metric_named(key: str | None, metrics: Sequence[Metric]) -> Metric:
    """Returns the metric with this key, or the first metric if the key is None."""
    by_key = {metric.key: metric for metric in metrics}
    require(key is None or key in by_key, f"select.metric: {key!r} is unknown; choose from {', '.join(by_key)}")
    return by_key[key] if key else metrics[0]
