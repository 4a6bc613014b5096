"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import math
import textwrap
from html import escape
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, colors, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_replay.experiments.statistics import Comparison, Report, Variant
from cl_replay.metric_table import METRICS, format_value
from cl_replay.replay.plan import format_plan
from cl_replay.reporting.tables import caption, cells

PLOT_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "cl_replay", "svg.fonttype": "none"}
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1700px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
.wide th { white-space: normal }
th:first-child, .plans td, .plans th { text-align: left }
.plans td, .wide td:first-child { white-space: normal; text-align: left }
.wide, figure { overflow-x: auto; margin: 0 }
.maps { display: flex; flex-wrap: wrap; gap: 1.5em 2.5em }
.maps td, .maps th { border: 0; font-size: 12px }
figcaption, summary { font-weight: 600; margin: .3em 0 }
details details { margin-left: 1.2em }
.notes { background: #fff6dd; padding: .8em 2em }
img { max-width: 100% }
"""


def as_html(report: Report) -> str:
    notes = "".join(f"<li>{escape(note)}</li>" for note in report.notes)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Replay results</title><style>{STYLE}</style><h1>Replay results</h1>\n"
        + (f'<ul class="notes">{notes}</ul>\n' if notes else "")
        + "\n".join(map(_section, report.comparisons))
        + "\n</html>\n"
    )


def _section(comparison: Comparison) -> str:
    parts = [f"<h2>{escape(comparison.condition)}</h2>"] * bool(comparison.condition)
    parts += [f"<p>{escape(caption(comparison))}</p>", f'<div class="wide">{_table(cells(comparison))}</div>']
    variants = [variant for variant in comparison.variants if variant.runs]
    if not variants:
        return "\n".join(parts)
    means = [_matrices(variant).mean(0) for variant in variants]
    known = [x for mean in means for x in mean.flat if math.isfinite(x)] or [0]
    scale = colors.Normalize(min(known), max(known))
    maps = (_heat_map(v.name, mean, comparison.measure, scale) for v, mean in zip(variants, means, strict=True))
    parts += [
        "<h3>After each task</h3><p>Means over seeds, with bands of one deviation.</p>",
        _curves(variants, comparison.measure),
        *_inside_tasks(variants),
        f"<h3>Mean {escape(comparison.measure)} on each task</h3>",
        f'<div class="maps">{"".join(maps)}</div>',
        "<h3>Plans and similarity scores</h3>",
        *map(_plans, variants),
    ]
    return "\n".join(parts)


def _matrices(variant: Variant) -> np.ndarray:
    return np.array([run["matrix"] for run in variant.runs.values()], dtype=float)


def _table(rows: list[list[str]], kind: str = "") -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return f'<table class="{kind}">' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


@rc_context(PLOT_STYLE)
def _curves(variants: list[Variant], measure: str) -> str:
    figure = Figure(figsize=(11, 4), layout="constrained")
    unit = 100 if measure == "accuracy" else 1
    curves = [metric for metric in METRICS[measure] if metric.headline]
    for axes, metric in zip(figure.subplots(1, len(curves)), curves, strict=True):
        lines = []
        for index, variant in enumerate(variants):
            matrices = torch.from_numpy(_matrices(variant))
            tasks = range(matrices.shape[1])
            values = unit * np.array(
                [[float(metric.formula(matrix[: task + 1])) for task in tasks] for matrix in matrices]
            )
            mean, style = values.mean(0), ["-", "--", ":"][index // 10 % 3]
            lines += axes.plot(tasks, mean, style, marker="o", ms=3, color=f"C{index}")
            if len(values) > 1:
                deviation = values.std(0, ddof=1)
                axes.fill_between(tasks, mean - deviation, mean + deviation, color=f"C{index}", alpha=0.12, lw=0)
        axes.set(xlabel="after task", ylabel=f"{metric.label} (%)" if measure == "accuracy" else metric.title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    shown = " and ".join(metric.label for metric in curves)
    return _picture(figure, lines, variants, f"{shown} after each task")


@rc_context(PLOT_STYLE)
def _inside_tasks(variants: list[Variant]) -> list[str]:
    figure, lines, drawn = Figure(figsize=(11, 4), layout="constrained"), [], []
    all_tasks, old_tasks = figure.subplots(1, 2, sharex=True)
    for index, variant in enumerate(variants):
        evaluations = [each for run in variant.runs.values() for each in run.get("during", [])]
        if not evaluations:
            continue
        style = {"color": f"C{index}", "ls": ["-", "--", ":"][index // 10 % 3], "lw": 1}
        lines += all_tasks.plot(*_by_step([(e["step"], e["row"]) for e in evaluations]), **style)
        old_tasks.plot(*_by_step([(e["step"], e["row"][:-1]) for e in evaluations if e["task"]]), **style)
        drawn.append(variant)
    if not drawn:
        return []
    for axes, label in ((all_tasks, "tasks so far"), (old_tasks, "old tasks")):
        axes.set(xlabel="optimizer step", ylabel=f"mean accuracy on the {label} (%)")
        axes.grid(alpha=0.3)
    heading = "<h3>Inside tasks</h3><p>Means over seeds. A dip on the old tasks is the stability gap.</p>"
    return [heading, _picture(figure, lines, drawn, "Accuracy inside tasks")]


def _by_step(rows: list[tuple[int, list[float]]]) -> tuple[list[int], list[float]]:
    means: dict[int, list[float]] = {}
    for step, row in rows:
        means.setdefault(step, []).append(100 * float(np.mean(row)))
    return sorted(means), [float(np.mean(means[step])) for step in sorted(means)]


def _picture(figure: Figure, lines: list[Any], variants: list[Variant], description: str) -> str:
    names = [textwrap.fill(variant.name, 130) for variant in variants]
    columns = min(4, max(1, 130 // (max(map(len, names)) + 6)))
    figure.set_figheight(3.7 + 0.23 * math.ceil(sum(name.count("\n") + 1 for name in names) / columns))
    figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return (
        f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}">'
    )


def _heat_map(name: str, matrix: np.ndarray, measure: str, scale: colors.Normalize) -> str:
    def cell(value: float) -> str:
        if math.isnan(value):
            return "<td></td>"
        level = float(scale(value))
        fill, ink = colors.to_hex(colormaps["Blues"](0.1 + 0.8 * level)), "white" if level > 0.6 else "black"
        return f'<td style="background:{fill};color:{ink}">{format_value(value, measure)}</td>'

    header = "<tr><th>task</th>" + "".join(f"<th>{task}</th>" for task in range(len(matrix))) + "</tr>"
    rows = "".join(f"<tr><th>after {task}</th>{''.join(map(cell, row))}</tr>" for task, row in enumerate(matrix))
    return f"<figure><figcaption>{escape(name)}</figcaption><table>{header}{rows}</table></figure>"


def _plans(variant: Variant) -> str:
    def row(plan: dict[str, Any]) -> list[str]:
        scores = "; ".join(
            f"{name}: " + ", ".join(f"task {task} {score:+.3f}" for task, score in by_task.items())
            for name, by_task in plan["scores"].items()
        )
        return [str(plan["task"]), format_plan(plan), plan["reason"], scores]

    seeds = "".join(
        f"<details{' open' * (index == 0)}><summary>seed {escape(str(seed))}</summary>"
        f"{_table([['task', 'plan', 'reason', 'scores'], *map(row, run['plans'][1:])], 'plans')}</details>"
        for index, (seed, run) in enumerate(variant.runs.items())
    )
    return f"<details open><summary>{escape(variant.name)}</summary>{seeds}</details>"
