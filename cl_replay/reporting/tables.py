"""A report as text. Whatever users named stays plain text in every format."""

import csv
import io
import math
import re
import unicodedata
from dataclasses import astuple

from cl_replay.experiments.estimates import Estimate
from cl_replay.experiments.statistics import Report
from cl_replay.files import printable
from cl_replay.reporting.layout import Style, Table, choice_tables, result_tables

COLUMN_LETTERS = 70
"""A wider table spans both columns of a page, since scaled into one it would be too small to read."""
CAPITALS = ("Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Upsilon", "Phi", "Psi", "Omega")
GREEK = [*map(str.lower, CAPITALS), "alpha", "beta", "epsilon", "zeta", "eta", "iota", "kappa", "mu", "nu", "rho"]
GREEK += ["tau", "chi"]
SIGNS = {"±": "pm", "\xd7": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty"}
SIGNS |= {"→": "to", "←": "gets", "↑": "uparrow", "↓": "downarrow", "\xb5": "mu", "\u2113": "ell", "†": "dagger"}
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would be arguments of a row's `\\`.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{MINUS SIGN}": "$-$",
    **{unicodedata.lookup(f"GREEK SMALL LETTER {x.replace('mbda', 'mda')}"): f"$\\{x}$" for x in GREEK},
    **{unicodedata.lookup(f"GREEK CAPITAL LETTER {x.replace('mbda', 'mda')}"): f"$\\{x}$" for x in CAPITALS},
    **{sign: f"$\\{name}$" for sign, name in SIGNS.items()},
}
PLAIN_LATEX = "ßæÆœŒøØłŁ¡¿£§©°²³\N{EN DASH}\N{EM DASH}“”\u2018\u2019…"  # pdflatex sets these with no package.
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def as_terminal(report: Report, style: Style = Style()) -> str:
    blocks = []
    for table in [*choice_tables(report), *result_tables(report, style)]:
        rows = [[printable(cell) for cell in row] for row in (table.flat_header, *table.rows)]
        for row, column in table.bold:
            rows[row + 1][column] = f"*{rows[row + 1][column]}"
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        form = "  ".join(f"{{:{'<' if place < table.names else '>'}{width}}}" for place, width in enumerate(widths))
        blocks.append("\n".join([printable(table.caption), *(form.format(*row).rstrip() for row in rows)]))
    notes = "\n".join(f"Note: {printable(note)}" for note in report.notes)
    return "\n\n".join(filter(None, [*blocks, notes])) + "\n"


def as_markdown(report: Report, style: Style = Style()) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", printable(words))

    blocks = []
    for table in [*result_tables(report, style), *choice_tables(report)]:
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        rows = [[*map(text, row[: table.names]), *row[table.names :]] for row in table.rows]
        for row, column in table.bold:
            rows[row][column] = f"**{rows[row][column]}**"
        lines = (f"| {' | '.join(row)} |" for row in (map(text, table.flat_header), rule, *rows))
        blocks += [text(table.caption), "\n".join(lines)]
    notes = "\n".join(f"- {text(note)}" for note in report.notes)
    return "\n\n".join(filter(None, [*blocks, notes])) + "\n"


def as_latex(report: Report, style: Style = Style()) -> str:
    lines, results = ["% Needs the packages booktabs and graphicx."], result_tables(report, style)
    for number, table in enumerate(results, 1):
        label = style.label if len(results) == 1 else style.label and f"{style.label}-{number}"
        lines += _latex_table(table, label)
    for table in choice_tables(report):
        lines += _latex_table(table, None)
    return "\n".join([*lines, *(f"\\par Note: {_latex(note)}" for note in report.notes)]) + "\n"


def _latex_table(table: Table, label: str | None) -> list[str]:
    def figures(cell: str) -> str:
        return "${}$".format(cell.replace("±", r"\pm").replace(" [", r"\ [")) if "." in cell else _latex(cell)

    rows = [[*map(_latex, row[: table.names]), *map(figures, row[table.names :])] for row in table.rows]
    for row, column in table.bold:
        rows[row][column] = rf"{{\boldmath{rows[row][column]}}}"
    titles, rules, end = [""] * table.names, "", table.names
    for title, span in table.groups:
        titles.append(rf"\multicolumn{{{span}}}{{c}}{{{_latex(title)}}}")
        rules, end = rules + rf" \cmidrule(lr){{{end + 1}-{end + span}}}", end + span
    alignment = "l" * table.names + "r" * (len(table.header) - table.names)
    letters = sum(max(map(len, column)) + 3 for column in zip(table.header, *table.rows, strict=True))
    kind = "table*" if letters > COLUMN_LETTERS else "table"
    return [
        rf"\begin{{{kind}}}",
        r"\centering",
        rf"\caption{{{_latex(table.caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        r"\smallskip",
        rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        *[" & ".join(titles) + r" \\" + rules] * bool(table.groups),
        " & ".join(map(_latex, table.header)) + r" \\ \midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\end{{{kind}}}",
    ]


def _latex(words: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", printable(words))))


def _latex_character(character: str) -> str:
    """A character that pdflatex lacks is given by its code, so that the paper compiles and no two names merge."""
    if character in LATEX or character in PLAIN_LATEX or character.isascii():
        return LATEX.get(character, character)
    letter, accent = (parts := unicodedata.normalize("NFD", character))[0], parts[1:]
    if letter.isascii() and accent in ACCENTS:
        return f"\\{ACCENTS[accent]}{{{letter}}}"
    return f"{{[U+{ord(character):04X}]}}"


def spreadsheet_text(words: str) -> str:
    """The text, with a `'` in front if a spreadsheet would run it as a formula."""
    is_formula = words.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+", words)
    return f"'{printable(words)}" if is_formula else printable(words)


def as_csv(report: Report) -> str:
    """A row for each variant and metric, in fractions and at full precision."""

    def figures(*values: float) -> list[object]:
        return ["" if math.isnan(x) else x for x in values]

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    own = ["seeds", "mean", "deviation", "low", "high"]
    paired = ["baseline", "pairs", *(f"difference_{x}" for x in own[1:]), "p", "p_holm"]
    writer.writerow(["condition", "variant", "metric", *own, *paired])
    for comparison in report.comparisons:
        baseline = spreadsheet_text(comparison.baseline)
        for variant in comparison.variants:
            for metric, estimate in variant.estimates.items():
                if math.isnan(estimate.mean):
                    continue
                names = [spreadsheet_text(comparison.condition), spreadsheet_text(variant.name), metric]
                difference = variant.differences.get(metric, Estimate.of([]))
                tested = figures(*astuple(difference), difference.p, variant.adjusted_p.get(metric, math.nan))
                writer.writerow([*names, *figures(*astuple(estimate)), baseline, *tested])
    return out.getvalue()
