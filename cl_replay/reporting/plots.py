"""A comparison's plots, for the page and as PDF."""

import io
import math
import textwrap
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from cl_replay.errors import require
from cl_replay.experiments.statistics import Comparison, Report, Variant, value
from cl_replay.metric_table import MATRIX, Metric

# Publishers refuse the Type 3 fonts that are matplotlib's default in a PDF.
PLOT_STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "cl_replay",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}


@rc_context(PLOT_STYLE)
def as_pdf(report: Report) -> bytes:
    """A page for each plot."""
    figures = []
    for comparison in report.comparisons:
        for figure in filter(
            None, (plot(comparison) for plot in (differences, after_tasks, inside_tasks, against_costs))
        ):
            if len(report.comparisons) > 1:
                figure.suptitle(comparison.condition)
            figures.append(figure)
    require(figures, "there is nothing to plot, since no run has finished")
    out = io.BytesIO()
    with PdfPages(out, metadata={"CreationDate": None}) as pdf:
        for figure in figures:
            pdf.savefig(figure)
    return out.getvalue()


@rc_context(PLOT_STYLE)
def differences(comparison: Comparison) -> Figure | None:
    if not (rows := paired_variants(comparison)):
        return None
    lines = max(len(_wrapped(variant.name)) for variant in rows)
    figure = Figure(figsize=(11, 1.3 + len(rows) * (0.2 + 0.17 * lines)), layout="constrained")
    metrics = _headlines(comparison)
    for axes, metric in zip(figure.subplots(1, len(metrics), sharey=True), metrics, strict=True):
        draw_differences(axes, comparison, metric)
    marks = {text: mark for mark, text in zip(*figure.axes[0].get_legend_handles_labels(), strict=True)}
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_differences(axes: Axes, comparison: Comparison, metric: Metric) -> None:
    [base] = (variant for variant in comparison.variants if variant.name == comparison.baseline)
    rows, unit = paired_variants(comparison), metric.unit
    for row, variant in enumerate(rows):
        seeds = [unit * (value(a, metric) - value(b, metric)) for a, b in variant.pairs_with(base)]
        gain = variant.differences[metric.key]
        axes.plot(seeds, [row + 0.2] * len(seeds), ".", color="0.55", label="one seed")
        margin = unit * (gain.high - gain.mean) if math.isfinite(gain.high) else None
        axes.errorbar(unit * gain.mean, row, xerr=margin, fmt="o", color="C0", label="mean, with 95% interval")
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(rows)), ["\n".join(_wrapped(variant.name)) for variant in rows])
    label = f"{metric.label} minus that of {base.name}{', in points' * (unit == 100)}"
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=textwrap.fill(label, 55))
    axes.grid(axis="x", alpha=0.3)


def paired_variants(comparison: Comparison) -> list[Variant]:
    return [each for each in comparison.variants if any(gain.count for gain in each.differences.values())]


@rc_context(PLOT_STYLE)
def after_tasks(comparison: Comparison) -> Figure | None:
    if not (variants := [variant for variant in comparison.variants if variant.runs]):
        return None
    figure, curves = Figure(figsize=(11, 4), layout="constrained"), _headlines(comparison)
    for axes, metric in zip(figure.subplots(1, len(curves)), curves, strict=True):
        lines, unit = [], metric.unit
        for index, variant in enumerate(variants):
            matrices = torch.from_numpy(matrices_of(variant, metric.matrix))
            tasks = range(matrices.shape[1])
            values = unit * np.array(
                [
                    [float(metric.of(each[: t + 1], run)) for t in tasks]
                    for each, run in zip(matrices, variant.runs.values(), strict=True)
                ]
            )
            mean = values.mean(0)
            lines += axes.plot(tasks, mean, marker="o", ms=3, **_line_style(index))
            if len(values) > 1:
                deviation = values.std(0, ddof=1)
                axes.fill_between(tasks, mean - deviation, mean + deviation, color=f"C{index}", alpha=0.12, lw=0)
        axes.set(xlabel="after task", ylabel=f"{metric.label} (%)" if unit == 100 else metric.title or metric.label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.axes[-1].set_title("Means over seeds, with bands of one deviation", loc="right", fontsize="small")
    return _with_legend(figure, lines, variants)


@rc_context(PLOT_STYLE)
def inside_tasks(comparison: Comparison) -> Figure | None:
    figure, lines, drawn = Figure(figsize=(11, 4), layout="constrained"), [], []
    all_tasks, old_tasks = figure.subplots(1, 2, sharex=True)
    for index, variant in enumerate(each for each in comparison.variants if each.runs):
        evaluations = [each for run in variant.runs.values() for each in run.get("during", [])]
        if not evaluations:
            continue
        style = {**_line_style(index), "lw": 1}
        lines += all_tasks.plot(*_by_step([(e["step"], e["row"]) for e in evaluations]), **style)
        old_tasks.plot(*_by_step([(e["step"], e["row"][:-1]) for e in evaluations if e["task"]]), **style)
        drawn.append(variant)
    for axes, label in ((all_tasks, "tasks so far"), (old_tasks, "old tasks")):
        axes.set(xlabel="optimizer step", ylabel=f"mean accuracy on the {label} (%)")
        axes.grid(alpha=0.3)
    return _with_legend(figure, lines, drawn) if drawn else None


@rc_context(PLOT_STYLE)
def against_costs(comparison: Comparison) -> Figure | None:
    costs = {"train_flops": "training FLOPs", "parameters": "parameters"}
    variants = [variant for variant in comparison.variants if variant.runs]
    drawn = [variant for variant in variants if all(variant.estimates[key].mean > 0 for key in costs)]
    if not drawn:
        return None
    figure, metric = Figure(figsize=(11, 4), layout="constrained"), _headlines(comparison)[0]
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        marks = []
        for variant in drawn:
            score, index = variant.estimates[metric.key], variants.index(variant)
            style: Any = {"color": f"C{index}", "marker": "osD^v<>p"[index % 8], "ls": "", "fillstyle": "none"}
            marks.append(
                axes.errorbar(
                    variant.estimates[key].mean, metric.unit * score.mean, metric.unit * score.deviation, **style
                )
            )
        axes.set(xlabel=label, xlim=(0, 1.1 * max(variant.estimates[key].mean for variant in drawn)))
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(metric.label + " (%)" * metric.in_percent)
    return _with_legend(figure, marks, drawn)


def matrices_of(variant: Variant, name: str = MATRIX) -> np.ndarray:
    """With NaN for a run that lacks this one."""
    blank = [np.full_like(run[MATRIX], np.nan, dtype=float) for run in variant.runs.values()]
    return np.array(
        [run.get(name, own) for run, own in zip(variant.runs.values(), blank, strict=True)], dtype=float
    )


def _headlines(comparison: Comparison) -> list[Metric]:
    return [metric for metric in comparison.metrics if metric.headline]


def _wrapped(name: str) -> list[str]:
    return textwrap.wrap(name, 45)


def _line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "ls": ["-", "--", ":"][index // 10 % 3]}


def _by_step(rows: list[tuple[int, list[float]]]) -> tuple[list[int], list[float]]:
    means: dict[int, list[float]] = {}
    for step, row in rows:
        means.setdefault(step, []).append(100 * float(np.mean(row)))
    return sorted(means), [float(np.mean(means[step])) for step in sorted(means)]


def _with_legend(figure: Figure, lines: list[Any], variants: list[Variant]) -> Figure:
    names = [textwrap.fill(variant.name, 130) for variant in variants]
    columns = min(4, max(1, 130 // (max(map(len, names)) + 6)))
    figure.set_figheight(3.7 + 0.23 * math.ceil(sum(name.count("\n") + 1 for name in names) / columns))
    figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure
