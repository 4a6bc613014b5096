"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Iterator
from dataclasses import replace
from html import escape

import numpy as np
from matplotlib.colors import Normalize

from cl_replay.experiments.statistics import Comparison, Report, Variant
from cl_replay.replay.plan import format_plan, format_scores
from cl_replay.reporting.layout import Style, Table, tables_of
from cl_replay.reporting.panels import Panel, panels_of
from cl_replay.reporting.plots import as_svg
from cl_replay.reporting.tables import render

STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1700px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; text-align: left; border-bottom: 1px solid #ddd }
td[style] { white-space: nowrap }
figure { overflow-x: auto; margin: 0 0 1.5em }
figcaption, summary { margin: .3em 0 }
.maps { display: flex; flex-wrap: wrap; gap: 0 2.5em }
.maps td, .maps th { border: 0; padding: 0; font-size: 12px }
.maps td div, .maps th, .maps td:first-child { padding: .3em .6em }
.maps figcaption, summary { font-weight: 600 }
.notes { background: #fff6dd; padding: .8em 2em }
img { width: 48%; max-width: 700px; min-width: 340px; margin: 1em 1% 0 0; vertical-align: top }
"""


def as_html(report: Report, style: Style, by_setting: Panel | None) -> str:
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Replay results</title><style>{STYLE}</style><h1>Replay results</h1>"
    ]
    if report.notes:
        parts += ['<ul class="notes">', *(f"<li>{escape(note)}</li>" for note in report.notes), "</ul>"]
    parts += map(_table, tables_of(report, replace(style, classes=True)))
    if by_setting:
        parts.append(_plot(by_setting))
    for comparison in report.comparisons:
        if comparison.finished:
            parts += _section(comparison)
    return "\n".join([*parts, "</html>\n"])


def _section(comparison: Comparison) -> Iterator[str]:
    if comparison.condition:
        yield f"<h2>{escape(comparison.condition)}</h2>"
    yield from map(_plot, panels_of(comparison))
    if maps := "\n".join(_heat_maps(comparison)):
        yield f'<h3>Mean {escape(comparison.measure)} on each task</h3><div class="maps">\n{maps}\n</div>'
    yield "<h3>Plans and similarity scores</h3>"
    yield from map(_plans, comparison.finished)


def _plot(panel: Panel) -> str:
    picture = base64.b64encode(as_svg(panel)).decode()
    return f'<img alt="{escape(panel.name)}" src="data:image/svg+xml;base64,{picture}">'


def _table(table: Table, has_markup: bool = False) -> str:
    body = render(table, "unsafehtml", escape, "<b>{}</b>", str if has_markup else escape)
    return f"<figure><figcaption>{escape(table.caption)}</figcaption>{body}</figure>"


def _heat_maps(comparison: Comparison) -> Iterator[str]:
    """Each variant's mean matrix, all on one scale of colours."""
    means = {
        variant.name: np.array([run["matrix"] for run in variant.runs.values()], dtype=float).mean(0)
        for variant in comparison.finished
    }
    means = {name: mean for name, mean in means.items() if np.isfinite(mean).any()}
    scale = Normalize()
    scale.autoscale([x for mean in means.values() for x in mean.flat if math.isfinite(x)] or [0])

    def cell(x: float) -> str:
        fill = f"rgba(66, 146, 198, {0.1 + 0.9 * scale(x):.2f})"
        return "" if math.isnan(x) else f'<div style="background: {fill}">{comparison.metrics[0].format(x)}</div>'

    for name, mean in means.items():
        rows = [[f"after {task}", *map(cell, row)] for task, row in enumerate(mean)]
        yield _table(Table(name, ["task", *map(str, range(len(mean)))], rows), has_markup=True)


def _plans(variant: Variant) -> str:
    rows = [
        [str(seed), str(plan["task"]), format_plan(plan), plan["reason"], "; ".join(format_scores(plan))]
        for seed, run in variant.runs.items()
        for plan in run.get("plans", [])[1:]
    ]
    table = _table(Table("", ["seed", "task", "plan", "reason", "scores"], rows, names=5))
    return f"<details><summary>{escape(variant.name)}</summary>{table}</details>"
