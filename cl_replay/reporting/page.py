"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import io
import math
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, rc_context

from cl_replay.experiments.statistics import Comparison, Report, Variant
from cl_replay.metric_table import Metric
from cl_replay.replay.plan import format_plan, format_scores
from cl_replay.reporting import panels, plots
from cl_replay.reporting.layout import Style, Table, choice_tables, result_tables

PLOTS = (
    (panels.differences, "Paired differences", "Each seed against the same seed of the baseline."),
    (panels.after_tasks, "After each task", "Each metric over the tasks so far."),
    (panels.inside_tasks, "Inside tasks", "Means over seeds. A dip on the old tasks is the stability gap."),
    (panels.against_costs, "Score against cost", "Means over seeds, with bars of one deviation."),
)
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1700px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
.wide th { white-space: normal }
th:first-child, .name { text-align: left }
td.name { white-space: normal }
.group { text-align: center }
.wide, figure { overflow-x: auto; margin: 0 }
.maps { display: flex; flex-wrap: wrap; gap: 1.5em 2.5em }
.maps td, .maps th { border: 0; font-size: 12px }
figcaption, summary { font-weight: 600; margin: .3em 0 }
details details { margin-left: 1.2em }
.notes { background: #fff6dd; padding: .8em 2em }
img { max-width: 100% }
"""


def as_html(report: Report, style: Style = Style(), by_setting: panels.Panel | None = None) -> str:
    notes = "".join(f"<li>{escape(note)}</li>" for note in report.notes)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Replay results</title><style>{STYLE}</style><h1>Replay results</h1>\n"
        + (f'<ul class="notes">{notes}</ul>\n' if notes else "")
        + "\n".join(map(_captioned, [*result_tables(report, replace(style, classes=True)), *choice_tables(report)]))
        + (_picture([by_setting], "Score against a setting") if by_setting else "")
        + "\n".join(map(_section, report.comparisons))
        + "\n</html>\n"
    )


def _captioned(table: Table) -> str:
    return f'<p>{escape(table.caption)}</p><div class="wide">{_table(table)}</div>'


def _section(comparison: Comparison) -> str:
    variants = [variant for variant in comparison.variants if variant.runs]
    if not variants:
        return ""
    parts = [f"<h2>{escape(comparison.condition)}</h2>"] * bool(comparison.condition)
    for plot, title, words in PLOTS:
        if shown := plot(comparison):
            parts.append(f"<h3>{title}</h3><p>{words}</p>{_picture(shown, title)}")
    means = [panels.matrices_of(variant).mean(0) for variant in variants]
    known = [x for mean in means for x in mean.flat if math.isfinite(x)] or [0]
    scale = colors.Normalize(min(known), max(known))
    maps = (_heat_map(v.name, mean, comparison.metrics[0], scale) for v, mean in zip(variants, means, strict=True))
    parts += [
        f"<h3>Mean {escape(comparison.measure)} on each task</h3>",
        f'<div class="maps">{"".join(maps)}</div>',
        "<h3>Plans and similarity scores</h3>",
        *map(_plans, variants),
    ]
    return "\n".join(parts)


@rc_context(plots.PLOT_STYLE)
def _picture(shown: list[panels.Panel], title: str) -> str:
    plots.draw(shown).savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}">'


def _table(table: Table) -> str:
    def cell(tag: str, text: str, row: int, column: int) -> str:
        content = f"<b>{escape(text)}</b>" if (row, column) in table.bold else escape(text)
        return f"<{tag}{' class=name' * (column < table.names)}>{content}</{tag}>"

    titles = "".join(f'<th class=group colspan="{span}">{escape(title)}</th>' for title, span in table.groups)
    lines = ["<th></th>" * table.names + titles] * bool(titles)
    for row, cells in enumerate([table.header, *table.rows], -1):
        lines.append("".join(cell("th" if row < 0 else "td", text, row, place) for place, text in enumerate(cells)))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _heat_map(name: str, matrix: np.ndarray, score: Metric, scale: colors.Normalize) -> str:
    def cell(value: float) -> str:
        if math.isnan(value):
            return "<td></td>"
        level = float(scale(value))
        fill, ink = colors.to_hex(colormaps["Blues"](0.1 + 0.8 * level)), "white" if level > 0.6 else "black"
        return f'<td style="background:{fill};color:{ink}">{score.format(value)}</td>'

    header = "<tr><th>task</th>" + "".join(f"<th>{task}</th>" for task in range(len(matrix))) + "</tr>"
    rows = "".join(f"<tr><th>after {task}</th>{''.join(map(cell, row))}</tr>" for task, row in enumerate(matrix))
    return f"<figure><figcaption>{escape(name)}</figcaption><table>{header}{rows}</table></figure>"


def _plans(variant: Variant) -> str:
    def row(plan: dict[str, Any]) -> list[str]:
        return [str(plan["task"]), format_plan(plan), plan["reason"], "; ".join(format_scores(plan))]

    header = ["task", "plan", "reason", "scores"]
    seeds = "".join(
        f"<details{' open' * (index == 0)}><summary>seed {escape(str(seed))}</summary>"
        f"{_table(Table('', header, list(map(row, run.get('plans', [])[1:])), names=4))}</details>"
        for index, (seed, run) in enumerate(variant.runs.items())
    )
    return f"<details open><summary>{escape(variant.name)}</summary>{seeds}</details>"
