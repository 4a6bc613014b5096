"""A report as tables of plain text, which each format then writes in its own way."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from more_itertools import all_equal, flatten

from cl_replay.errors import require, require_choice
from cl_replay.experiments.estimates import ROUNDING, Estimate
from cl_replay.experiments.statistics import Comparison, Report, Variant
from cl_replay.reporting.columns import EMPTY, Column, columns_of, spread, usual_columns
from cl_replay.results.file import Results
from cl_replay.results.metric_table import metric_named

MOST_CLASSES = 5


@dataclass(frozen=True)
class Style:
    """What the flags of `cl-replay report` ask for."""

    columns: list[str] | None = None
    side_by_side: bool = False
    bold: bool = False
    caption: str | None = None
    label: str | None = None
    detect: float | None = None
    classes: bool = False
    table_only: bool = False

    def __post_init__(self) -> None:
        require(self.detect is None or 0 < self.detect < math.inf, f"--detect must be above 0, not {self.detect}")
        is_label = self.label is None or re.fullmatch(r"[\w:.-]+", self.label, re.ASCII)
        require(is_label, f"--label may hold letters, digits and _ : . - but is {self.label!r}")


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    """In each row, the first `names` cells hold text from users, which must be escaped. The others hold numbers."""
    names: int = 1
    groups: list[str] = field(default_factory=list)
    """If conditions stand side by side, the condition of each column."""
    label: str | None = None


def tables_of(report: Report, style: Style) -> list[Table]:
    """Returns the tables of results, followed by any tables of classes and of tuned settings."""
    groups = [report.comparisons] if style.side_by_side else [[each] for each in report.comparisons]
    tables = [_result_table(group, style) for group in groups]
    if len(tables) > 1:
        for number, (table, comparison) in enumerate(zip(tables, report.comparisons, strict=True), 1):
            table.caption = _under(comparison, table.caption)
            table.label = style.label and f"{style.label}-{number}"
    if style.classes:
        tables += map(_class_table, report.comparisons)
    if not style.table_only:
        tables += flatten(map(_choice_tables, report.comparisons))
    return [table for table in tables if table.rows]


def _result_table(comparisons: list[Comparison], style: Style) -> Table:
    is_alike = all_equal((each.measure, each.baseline) for each in comparisons)
    require(is_alike, "--side_by_side needs conditions with one measure and one baseline")
    chosen = {each.condition: _chosen_columns(each, style) for each in comparisons}
    columns = list(flatten(chosen.values()))
    names = dict.fromkeys(flatten(column.cells for column in columns))
    rows = [[name, *(column.cells.get(name, EMPTY) for column in columns)] for name in names]
    caption = style.caption or _caption(comparisons, columns, style.bold)
    table = Table(caption, ["variant", *(column.title for column in columns)], rows, label=style.label)
    if len(chosen) > 1:
        table.groups = ["", *(condition for condition, own in chosen.items() for _ in own)]
    return table


def _chosen_columns(comparison: Comparison, style: Style) -> list[Column]:
    columns, score = columns_of(comparison, style.bold, style.detect), comparison.metrics[0].key
    names = style.columns or ([score, f"delta_{score}"] if style.side_by_side else [])
    if names in ([], ["all"]):
        names = usual_columns(comparison, columns, everything=bool(names))
    if any(name.startswith("needed_") for name in names):
        require(style.detect, "a column of the seeds needed needs --detect")
    elif style.detect:
        names = [*names, f"needed_{score}"]
    for name in names:
        require_choice("--columns", name, columns)
    return [columns[name] for name in names]


def _caption(comparisons: list[Comparison], columns: list[Column], bold: bool) -> str:
    runs = [run for each in comparisons for run in each.runs]
    if not runs:
        return "No run has finished."
    splits = " and ".join(sorted({run.get("evaluated_on", "") for run in runs}))
    counts = " or ".join(map(str, sorted({len(variant.runs) for each in comparisons for variant in each.finished})))
    seeds = "from 1 seed" if counts == "1" else f"mean ± standard deviation over {counts} seeds"
    sentences = [f"{_unit(runs[0], splits)}, {seeds}."]
    sentences += (column.explanation for column in columns if column.figures)
    if bold:
        sentences.append("The best mean is marked.")
    return " ".join(dict.fromkeys(filter(None, sentences)))


def _choice_tables(comparison: Comparison) -> list[Table]:
    """The table of the points that `select` tried, in a list that is empty if nothing was tuned."""
    choices = [variant.choice for variant in comparison.finished if variant.choice]
    if not choices:
        return []
    first = choices[0]
    metric = metric_named(first["metric"], comparison.metrics)
    rows = [
        [
            choice["variant"],
            point["label"],
            spread(Estimate.of(point["scores"]), metric) if point["scores"] else "diverged",
            "yes" if number == choice["chosen"] else "",
        ]
        for choice in choices
        for number, point in enumerate(choice["tried"])
    ]
    unit = _unit(comparison.runs[0], first.get("evaluated_on") or "validation")
    caption = _under(comparison, f"{unit} of the settings tried, with the seeds {first['seeds']}.")
    return [Table(caption, ["variant", "settings", metric.label, "chosen"], rows, names=2)]


def _class_table(comparison: Comparison) -> Table:
    percent = comparison.metrics[0].format
    rows = [
        [variant.name, name, percent(best), percent(last), percent(change, "+")]
        for variant in comparison.variants
        for change, name, best, last in sorted(_recalls(variant))[:MOST_CLASSES]
        if change < -ROUNDING
    ]
    caption = _under(comparison, "The classes that lost most, in percent, as means over seeds.")
    return Table(caption, ["variant", "class", "best recall", "final recall", "change"], rows, names=2)


def _recalls(variant: Variant) -> Iterator[tuple[float, str, float, float]]:
    """Yields each class's change in recall, its name, its best recall and its final recall, as means over seeds."""
    recalls = defaultdict(list)
    for run in variant.runs.values():
        for each in run.get("per_class", []):
            if each["recall"] is not None:
                recalls[each["name"]].append((each["best_recall"], each["recall"]))
    for name, own in recalls.items():
        best, last = np.mean(own, axis=0)
        yield last - best, name, best, last


def _unit(results: Results, split: str) -> str:
    measure = f"{split.capitalize()} {results['measure']}".strip()
    if "higher_is_better" in results:
        return f"{measure} ({'higher' if results['higher_is_better'] else 'lower'} is better)"
    return f"{measure} in percent" if results["measure"] == "accuracy" else measure


def _under(comparison: Comparison, caption: str) -> str:
    return f"{comparison.condition}: {caption}" if comparison.condition else caption
