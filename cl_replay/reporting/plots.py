"""Drawing panels: side by side for the page, and each at the width of a paper's column."""

import io
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from cl_replay.errors import require
from cl_replay.experiments.statistics import Report
from cl_replay.files import csv_text
from cl_replay.reporting import panels
from cl_replay.reporting.panels import Panel
from cl_replay.reporting.tables import spreadsheet_text

# Publishers refuse the Type 3 fonts that are matplotlib's default in a PDF.
PLOT_STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "cl_replay",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
PAPER_STYLE: Any = {**PLOT_STYLE, "font.size": 8, "lines.linewidth": 1.1, "lines.markersize": 4}
COLUMN_INCHES = 3.25
# Okabe and Ito's palette for colour-blind readers, less its yellow. Markers and dashes tell lines apart in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS, DASHES = "os^DvPX<>*h", ("-", "--", "-.", ":")
PLOTS = (panels.differences, panels.after_tasks, panels.inside_tasks, panels.against_costs)


@rc_context(PLOT_STYLE)
def as_pdf(report: Report) -> bytes:
    """A wide page for each plot."""
    figures = []
    for comparison in report.comparisons:
        for own in filter(None, (plot(comparison) for plot in PLOTS)):
            figures.append(draw(own))
            if len(report.comparisons) > 1:
                figures[-1].suptitle(comparison.condition)
    require(figures, "there is nothing to plot, since no run has finished")
    return _pdf(figures)


def named_panels(report: Report) -> Iterator[tuple[str, Panel]]:
    """Each with a name for its files."""
    for number, comparison in enumerate(report.comparisons, 1):
        prefix = f"{number}-{comparison.condition[:40]}-" * (len(report.comparisons) > 1)
        for panel in (panel for plot in PLOTS for panel in plot(comparison)):
            yield re.sub(r"[^\w-]+", "-", prefix + panel.name), panel


@rc_context(PAPER_STYLE)
def for_paper(panel: Panel) -> bytes:
    return _pdf([draw([panel], COLUMN_INCHES)])


def as_csv(panel: Panel) -> str:
    rows = []
    for series in panel.series:
        for x, samples, point in zip(series.x, series.samples, series.points(panel.band), strict=True):
            place = {spreadsheet_text(panel.x_label): spreadsheet_text(x) if isinstance(x, str) else x}
            figures = ["" if math.isnan(each) else each for each in point]
            names = [spreadsheet_text(panel.y_label), f"low ({panel.band})", "high"]
            own = dict(zip(names, figures, strict=True)) | {"seeds": len(samples)}
            rows.append({"variant": spreadsheet_text(series.name), **(place if panel.x_label else {}), **own})
    return csv_text(rows)


def draw(shown: list[Panel], width: float = 11) -> Figure:
    """Panels of one kind side by side, with one legend below."""
    figure, first = Figure(layout="constrained"), shown[0]
    is_narrow, are_differences = width <= COLUMN_INCHES, first.kind == "differences"
    letters, line = (48, 0.16) if is_narrow else (130, 0.23)
    every = figure.subplots(1, len(shown), sharey=are_differences or first.kind == "costs", squeeze=False)[0]
    marks: dict[str, Any] = {}
    for axes, panel in zip(every, shown, strict=True):
        marks |= draw_differences(axes, panel, is_narrow) if are_differences else _draw_series(axes, panel)
    names = [textwrap.fill(name, letters - 6) for name in marks]
    for columns in range(min(4, len(names)), 0, -1):
        options: Any = {"ncols": columns, "frameon": False, "handlelength": 2.6, "columnspacing": 1}
        figure.legends = []
        box = figure.legend(marks.values(), names, loc="outside lower center", **options).get_window_extent()
        if box.width < (width - 0.1) * figure.dpi:
            break
    legend = line * math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
    height = 2.1 if is_narrow else 3.7
    if are_differences:
        lines = max(len(_wrapped(each.name, is_narrow)) for each in first.series)
        height = 4 * line + len(first.series) * line * (0.9 + 0.75 * lines)
    elif not is_narrow:
        every[-1].set_title(f"Means, with {first.band}", loc="right", fontsize="small")
    figure.set_size_inches(width, height + legend)
    return figure


def draw_differences(axes: Axes, panel: Panel, is_narrow: bool = False) -> dict[str, Any]:
    for row, series in enumerate(panel.series):
        [(mean, _, high)], [seeds] = series.points(panel.band), series.samples
        axes.plot(seeds, [row + 0.2] * len(seeds), ".", color="0.55", label="one seed")
        margin = high - mean if math.isfinite(high) else None
        axes.errorbar(mean, row, xerr=margin, fmt="o", color=COLOURS[0], label="mean, with 95% interval")
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(panel.series)), ["\n".join(_wrapped(each.name, is_narrow)) for each in panel.series])
    axes.set(ylim=(len(panel.series) - 0.4, -0.6), xlabel=textwrap.fill(panel.y_label, 32 if is_narrow else 40))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x", alpha=0.3)
    return {text: mark for mark, text in zip(*axes.get_legend_handles_labels(), strict=True)}


def _draw_series(axes: Axes, panel: Panel) -> dict[str, Any]:
    marks: dict[str, Any] = {}
    for series in panel.series:
        number, (mean, low, high) = series.style, np.array(series.points(panel.band)).T
        colour, dashes = COLOURS[number % len(COLOURS)], DASHES[number % len(DASHES)]
        marker: Any = {"marker": MARKERS[number % len(MARKERS)], "fillstyle": "none" if number % 2 else "full"}
        if series.x == [None]:
            marks[series.name] = axes.axhline(mean[0], color=colour, ls=dashes)
            axes.axhspan(low[0], high[0], color=colour, alpha=0.12, lw=0)
        elif len(series.x) == 1 or isinstance(series.x[0], str):  # No values lie between two names.
            marks[series.name] = axes.errorbar(series.x, mean, high - mean, color=colour, ls="", **marker)
        else:
            marker["markevery"] = max(1, len(series.x) // 10)
            [marks[series.name]] = axes.plot(series.x, mean, color=colour, ls=dashes, **marker)
            axes.fill_between(series.x, low, high, color=colour, alpha=0.12, lw=0)
    axes.set(xlabel=panel.x_label, ylabel=textwrap.fill(panel.y_label, 32))
    axes.grid(alpha=0.3)
    xs = list({x for series in panel.series for x in series.x if x is not None})
    if panel.kind == "curves":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif panel.kind == "costs":
        axes.set_xlim(0, 1.1 * max(xs))
        axes.xaxis.set_major_formatter(EngFormatter())
    elif panel.kind == "setting" and not any(isinstance(x, str) for x in xs):
        if max(xs) >= 10 * min(xs) > 0:
            axes.set(xscale="log", xlabel=f"{panel.x_label} (log scale)")
            axes.xaxis.set_minor_locator(NullLocator())
        ticks = sorted(xs)[:: len(xs) // 8 + 1]
        axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
    return marks


def _wrapped(name: str, is_narrow: bool) -> list[str]:
    width = 18 if is_narrow else 45
    is_far_too_long = any(len(word) > 1.5 * width for word in name.split())
    return textwrap.wrap(name, width, break_long_words=is_far_too_long) or [""]


def _pdf(figures: list[Figure]) -> bytes:
    out = io.BytesIO()
    with PdfPages(out, metadata={"CreationDate": None}) as pdf:
        for figure in figures:
            pdf.savefig(figure)
    return out.getvalue()
