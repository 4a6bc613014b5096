"""Drawing a panel, either wide for reading or at the width of a paper's column."""

import io
import textwrap
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_replay.reporting.panels import Panel
from cl_replay.reporting.tables import spreadsheet

COLUMN_INCHES, WIDE_INCHES = 3.25, 5.5
LETTERS_PER_INCH, LINE_INCHES = 15, 0.16
STYLE: Any = {
    "font.size": 8,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.columnspacing": 1,
    "text.parse_math": False,
    "svg.hashsalt": "cl_replay",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers refuse the Type 3 fonts that are matplotlib's default.
}
# Okabe and Ito's palette for colour-blind readers, less its yellow. Markers and dashes tell lines apart in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS, DASHES = "os^DvPX<>*h", ("-", "--", "-.", ":")


@rc_context(STYLE)
def as_pdf(panels: list[Panel], width: float) -> bytes:
    """Returns a PDF with one panel on each page. `width` is in inches."""
    with PdfPages(out := io.BytesIO(), metadata={"CreationDate": None}) as pdf:
        for panel in panels:
            pdf.savefig(_draw(panel, width))
    return out.getvalue()


@rc_context(STYLE)
def as_svg(panel: Panel) -> bytes:
    _draw(panel, WIDE_INCHES).savefig(out := io.BytesIO(), format="svg", metadata={"Date": None})
    return out.getvalue()


def as_csv(panel: Panel) -> str:
    rows: list[list[Any]] = [["variant", panel.x_label, panel.y.label, f"low ({panel.band})", "high", "seeds"]]
    for name, series in panel.series.items():
        rows += [[name, x, *panel.point(estimate), len(estimate.values)] for x, estimate in series.items()]
    if not panel.x_label:
        for row in rows:
            del row[1]
    return spreadsheet(rows)


def draw_differences(axes: Axes, panel: Panel, letters: int = 45) -> dict[str, Any]:
    """Draws a row for each variant, with its name wrapped at `letters`. Returns the marks for a legend."""
    marks: dict[str, Any] = {}
    for row, series in enumerate(panel.series.values()):
        (mean, _, high), seeds = panel.point(series[None]), np.multiply(panel.y.unit, series[None].values)
        [marks["one seed"]] = axes.plot(seeds, [row + 0.2] * len(seeds), ".", color="0.55")
        marks["mean, with 95% interval"] = axes.errorbar(mean, row, xerr=high - mean, fmt="o", color=COLOURS[0])
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(panel.series)), [textwrap.fill(name, letters) for name in panel.series])
    axes.set(ylim=(len(panel.series) - 0.4, -0.6), xlabel=textwrap.fill(panel.y.label, 32))
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
    axes.grid(axis="x", alpha=0.3)
    return marks


def _draw(panel: Panel, width: float) -> Figure:
    figure, letters = Figure(layout="constrained"), int(LETTERS_PER_INCH * width)
    axes = figure.subplots()
    if panel.kind == "differences":
        marks = draw_differences(axes, panel, letters * 2 // 5)
        breaks = max(label.get_text().count("\n") for label in axes.get_yticklabels())
        height = LINE_INCHES * (7 + len(panel.series) * (1.65 + 0.75 * breaks))
    else:
        marks, height = _draw_series(axes, panel), 0.65 * width
    if width > COLUMN_INCHES:  # A paper gives this in its caption.
        axes.set_title(f"{panel.condition}\nMeans, with {panel.band}".strip(), size="medium")
    names = [textwrap.fill(name, letters - 6) for name in marks]
    columns = max(1, letters // (max(map(len, names)) + 7))
    legend = figure.legend(marks.values(), names, loc="outside lower center", ncols=columns)
    figure.set_size_inches(width, height + legend.get_window_extent().height / figure.dpi)
    return figure


def _draw_series(axes: Axes, panel: Panel) -> dict[str, Any]:
    marks: dict[str, Any] = {}
    for (name, series), colour, dashes, marker in zip(
        panel.series.items(), *map(cycle, (COLOURS, DASHES, MARKERS)), strict=False
    ):
        if not series:
            continue
        xs, (mean, low, high) = list(series), np.transpose([panel.point(estimate) for estimate in series.values()])
        if xs == [None]:
            marks[name] = axes.axhline(mean[0], color=colour, ls=dashes)
            axes.axhspan(low[0], high[0], color=colour, alpha=0.12, lw=0)
        elif len(xs) == 1 or isinstance(xs[0], str):  # No values lie between two names.
            marks[name] = axes.errorbar(xs, mean, high - mean, color=colour, ls="", marker=marker)
        else:
            [marks[name]] = axes.plot(
                xs, mean, color=colour, ls=dashes, markevery=len(xs) // 10 or 1, marker=marker
            )
            axes.fill_between(xs, low, high, color=colour, alpha=0.12, lw=0)
    axes.set(xlabel=panel.x_label, ylabel=textwrap.fill(panel.y.label, 25))
    axes.grid(alpha=0.3)
    if panel.kind == "setting":
        _tick_values(axes, set().union(*panel.series.values()) - {None})
    else:  # Tasks, steps and costs all count from 0.
        axes.update_datalim([(0, 0)], updatey=False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return marks


def _tick_values(axes: Axes, values: set[Any]) -> None:
    """Puts ticks at a numeric setting's values, on a logarithmic axis if they span a factor of ten."""
    if any(isinstance(x, str) for x in values):
        return
    if max(values) >= 10 * min(values) > 0:
        axes.set(xscale="log", xlabel=f"{axes.get_xlabel()} (log scale)")
        axes.minorticks_off()
    ticks = sorted(values)[:: len(values) // 8 + 1]
    axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
