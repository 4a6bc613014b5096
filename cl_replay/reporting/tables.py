"""A report as text. Whatever users named stays plain text in every format."""

import csv
import io
import math
import re
from dataclasses import asdict

from cl_replay.experiments.statistics import Comparison, Estimate, Report, Variant
from cl_replay.metric_table import METRICS, Metric, format_value

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would be arguments of a row's `\\`.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}


def caption(comparison: Comparison) -> str:
    runs = [run for variant in comparison.variants for run in variant.runs.values()]
    splits = " and ".join(sorted({run.get("evaluated_on", "") for run in runs}))
    unit = f"{splits} accuracy in percent".strip() if comparison.measure == "accuracy" else "errors"
    text = f"{comparison.condition}: {unit}" if comparison.condition else unit.capitalize()
    text += ", mean ± deviation over seeds."
    if any(variant.differences for variant in comparison.variants):
        text += f" Δ is the difference from {comparison.baseline}, paired by seed, with its 95% interval."
    return text


def shown_metrics(comparison: Comparison) -> list[Metric]:
    runs = [run for variant in comparison.variants for run in variant.runs.values()]
    scenarios = {run.get("scenario") for run in runs} or {None}
    shown = [metric for metric in METRICS[comparison.measure] if any(map(metric.is_shown_in, scenarios))]
    if all(len(set(run.get("test_sizes", []))) < 2 for run in runs):
        # With test sets of one size, weighing by them gives ACC again.
        shown = [metric for metric in shown if metric.also_takes != "test_sizes"]
    return [m for m in shown if m.also_takes != "during" or any(run.get("during") for run in runs)]


def cells(comparison: Comparison) -> list[list[str]]:
    """The header, then a row for each variant."""
    measure, variants, metrics = comparison.measure, comparison.variants, shown_metrics(comparison)

    def spread(estimate: Estimate) -> str:
        mean, deviation = format_value(estimate.mean, measure), format_value(estimate.deviation, measure)
        return mean if math.isnan(estimate.deviation) else f"{mean} ± {deviation}"

    def interval(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        mean, low, high = (format_value(x, measure, "+") for x in (estimate.mean, estimate.low, estimate.high))
        return mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"

    def cost(variant: Variant, key: str, unit: int = 1) -> str:
        mean = variant.estimates[key].mean
        return "-" if math.isnan(mean) else f"{mean / unit:,.0f}"

    columns = {"variant": [v.name for v in variants], "seeds": [str(len(v.runs)) for v in variants]}
    for metric in metrics:
        columns[metric.label] = [spread(v.estimates[metric.key]) for v in variants]
    columns["samples"] = [cost(v, "samples_trained") for v in variants]
    columns["seconds"] = [cost(v, "train_seconds") for v in variants]
    if any(not math.isnan(v.estimates["memory_bytes"].mean) for v in variants):
        columns["memory kB"] = [cost(v, "memory_bytes", 1000) for v in variants]
    if any(v.differences for v in variants):
        columns["pairs"] = [str(v.differences[metrics[0].key].count) if v.differences else "-" for v in variants]
        for metric in metrics:
            if metric.headline:
                columns[f"Δ {metric.label}"] = [interval(v.differences.get(metric.key)) for v in variants]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def as_terminal(report: Report) -> str:
    blocks = []
    for comparison in report.comparisons:
        table = [[_printable(cell) for cell in row] for row in cells(comparison)]
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table]
        blocks.append("\n".join([_printable(caption(comparison)), *lines]))
    notes = "\n".join(f"Note: {_printable(note)}" for note in report.notes)
    return "\n\n".join(filter(None, [*blocks, notes])) + "\n"


def as_markdown(report: Report) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", _printable(words))

    blocks = []
    for comparison in report.comparisons:
        header, *rows = cells(comparison)
        table = [header, ["---", *["---:"] * (len(header) - 1)], *([text(row[0]), *row[1:]] for row in rows)]
        blocks += [text(caption(comparison)), "\n".join(f"| {' | '.join(row)} |" for row in table)]
    notes = "\n".join(f"- {text(note)}" for note in report.notes)
    return "\n\n".join(filter(None, [*blocks, notes])) + "\n"


def as_latex(report: Report) -> str:
    def text(words: str) -> str:
        return "".join(LATEX.get(character, character) for character in _printable(words))

    def figures(cell: str) -> str:
        return "${}$".format(cell.replace("±", r"\pm").replace(" [", r"\ [")) if "." in cell else cell

    lines = ["% Needs the packages booktabs and graphicx."]
    for comparison in report.comparisons:
        header, *rows = cells(comparison)
        lines += [
            r"\begin{table}",
            rf"\caption{{{text(caption(comparison))}}}",
            rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"\toprule",
            " & ".join(map(text, header)) + r" \\ \midrule",
            *(" & ".join([text(row[0]), *map(figures, row[1:])]) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([*lines, *(f"\\par Note: {text(note)}" for note in report.notes)]) + "\n"


def spreadsheet_text(words: str) -> str:
    """With a `'` in front if a spreadsheet would run it as a formula."""
    is_formula = words.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+", words)
    return f"'{_printable(words)}" if is_formula else _printable(words)


def as_csv(report: Report) -> str:
    """A row for each variant and metric, in fractions and at full precision."""

    def figures(estimate: Estimate | None) -> list[object]:
        return ["" if math.isnan(x) else x for x in asdict(estimate or Estimate.of([])).values()]

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    own = ["seeds", "mean", "deviation", "low", "high"]
    writer.writerow(
        ["condition", "variant", "metric", *own, "baseline", "pairs", *(f"difference_{x}" for x in own[1:])]
    )
    for comparison in report.comparisons:
        for variant in comparison.variants:
            for metric, estimate in variant.estimates.items():
                if math.isnan(estimate.mean):
                    continue
                names = [spreadsheet_text(comparison.condition), spreadsheet_text(variant.name), metric]
                difference = figures(variant.differences.get(metric))
                writer.writerow([*names, *figures(estimate), spreadsheet_text(comparison.baseline), *difference])
    return out.getvalue()


def _printable(words: str) -> str:
    return "".join(character if character.isprintable() else " " for character in words)
