"""Writes a report's tables as text, Markdown, LaTeX or CSV. Names from users are escaped in every format."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from more_itertools import run_length
from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from cl_replay.common.files import printable
from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.statistics import Report
from cl_replay.reporting.columns import Best
from cl_replay.reporting.layout import Style, Table, tables_of

COLUMN_LETTERS = 70
"""A wider table spans both columns of a page, since scaled into one it would be too small to read."""
CSV_HEADER = [
    "condition",
    "variant",
    "metric",
    "seeds",
    "mean",
    "deviation",
    "low",
    "high",
    "baseline",
    "pairs",
    "difference_mean",
    "difference_deviation",
    "difference_low",
    "difference_high",
    "p",
    "p_holm",
]
# pylatexenc has commands for many more characters, but pdflatex would need further packages to set them.
PDFLATEX_CHARACTERS = re.compile(
    "(?![«»ÐðÞþĐđĄąĘęĮįŲųŊŋŉ])[ -ž]"  # Latin, but for the letters that need another font encoding
    "|[\u0391-\u03a9\u03b1-\u03c9]"  # Greek
    "|[\u2013\u2014\u2018\u2019“”†…€\u2113←↑→↓\u2212∞≈≠≤≥]"  # dashes, quotation marks and signs
)


def render(
    table: Table, form: str, text: Callable[[str], str], bold: str, figure: Callable[[str], str] = str
) -> str:
    """Writes a table as text.

    Args:
        table: The table to write.
        form: The name of one of tabulate's formats.
        text: A function that escapes names from users.
        bold: The format string for a cell that holds the best mean.
        figure: A function that formats a cell of numbers.
    """

    def marked(cell: str) -> str:
        return bold.format(figure(cell)) if isinstance(cell, Best) else figure(cell)

    rows = [[*map(text, row[: table.names]), *map(marked, row[table.names :])] for row in table.rows]
    header = [
        text(f"{group}: {title}" if group else title) for group, title in zip_longest(table.groups, table.header)
    ]
    return tabulate(rows, header, form, disable_numparse=True, stralign="right", colalign=["left"] * table.names)


def as_terminal(report: Report, style: Style) -> str:
    tables = tables_of(report, style)
    blocks = [f"{printable(table.caption)}\n{render(table, 'plain', printable, '*{}')}\n\n" for table in tables]
    return "".join(blocks + [f"Note: {printable(note)}\n" for note in report.notes])


def as_markdown(report: Report, style: Style) -> str:
    tables = tables_of(report, style)
    blocks = [f"{_markdown(table.caption)}\n\n{render(table, 'pipe', _markdown, '**{}**')}\n\n" for table in tables]
    return "".join(blocks + [f"- {_markdown(note)}\n" for note in report.notes])


def as_latex(report: Report, style: Style) -> str:
    blocks = ["% Needs the packages booktabs and graphicx.\n", *map(_latex_table, tables_of(report, style))]
    return "\n".join(blocks + [f"\\par Note: {_latex(note)}\n" for note in report.notes])


def as_csv(report: Report) -> str:
    """A row for each variant and metric, in fractions and at full precision."""

    def figures(estimate: Estimate) -> list[float]:
        return [len(estimate.values), estimate.mean, estimate.deviation, *estimate.interval]

    rows: list[Any] = [CSV_HEADER]
    for comparison in report.comparisons:
        for variant in comparison.variants:
            for key, estimate in variant.estimates.items():
                if not math.isnan(estimate.mean):
                    gain = variant.differences.get(key, Estimate([]))
                    own = [comparison.condition, variant.name, key, *figures(estimate)]
                    rows.append([*own, comparison.baseline, *figures(gain), gain.p, gain.adjusted_p])
    return spreadsheet(rows)


def spreadsheet(rows: Iterable[Iterable[Any]]) -> str:
    """Writes rows as CSV. NaN becomes an empty cell, and text that looks like a formula is escaped."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return _spreadsheet_text(value)
        return None if value is None or math.isnan(value) else value

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def _spreadsheet_text(words: str) -> str:
    """The text, with a `'` in front if a spreadsheet would run it as a formula."""
    is_formula = words.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+", words)
    return f"'{printable(words)}" if is_formula else printable(words)


def _markdown(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", printable(words))


def _latex_table(table: Table) -> str:
    spans, rules, last = "", "", 1
    for condition, count in run_length.encode(table.groups[1:]):
        spans += rf" & \multicolumn{{{count}}}{{c}}{{{_latex(condition)}}}"
        rules += rf" \cmidrule(lr){{{last + 1}-{last + count}}}"
        last += count
    group_row = f"\n{spans} \\\\{rules}" if spans else ""
    label = rf"\label{{{table.label}}}" if table.label else ""
    # tabulate's booktabs format would escape our commands, so its plain one gets the rules of booktabs.
    tabular = render(replace(table, groups=[]), "latex_raw", _latex, r"{{\boldmath{}}}", _latex_figure)
    begin, head, body, end = tabular.split(r"\hline")
    letters = sum(max(map(len, column)) + 3 for column in zip(table.header, *table.rows, strict=True))
    kind = "table*" if letters > COLUMN_LETTERS else "table"
    return (
        f"\\begin{{{kind}}}\n\\centering\n\\caption{{{_latex(table.caption)}}}{label}\n\\smallskip\n"
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
        f"{{{begin}\\toprule{group_row}{head}\\midrule{body}\\bottomrule{end}}}\n\\end{{{kind}}}\n"
    )


def _latex_figure(cell: str) -> str:
    """Puts numbers in math mode, where minus and plus-minus signs are typeset properly."""
    return "${}$".format(cell.replace("±", r"\pm").replace(" [", r"\ [")) if "." in cell else _latex(cell)


def _latex(words: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", printable(words))))


def _latex_character(character: str) -> str:
    if character in "[*":  # At the start of a row, these would be arguments of the `\\` before it.
        return f"{{{character}}}"
    if character == "|":  # The default font has a dash in its place.
        return r"\textbar{}"
    # With its code in place of any other character, the paper compiles and no two names merge.
    return unicode_to_latex(character) if PDFLATEX_CHARACTERS.match(character) else f"{{[U+{ord(character):04X}]}}"
