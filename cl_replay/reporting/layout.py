"""A report as tables of plain text, which each format then writes in its own way."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from more_itertools import all_equal, map_reduce

from cl_replay.errors import require, require_choice
from cl_replay.experiments.estimates import ROUNDING, Estimate
from cl_replay.experiments.statistics import Comparison, Report, Variant
from cl_replay.reporting.columns import EMPTY, Column, columns_of, spread, usual_columns
from cl_replay.results.metric_table import metric_named, metrics_of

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

    def __post_init__(self) -> None:
        require(self.detect is None or 0 < self.detect < math.inf, f"--detect must be above 0, not {self.detect}")
        is_label = self.label is None or re.fullmatch(r"[\w:.-]+", self.label, re.ASCII)
        require(is_label, f"--label may hold letters, digits and _ : . - but is {self.label!r}")


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    """Each begins with `names` cells of users' text, and goes on with our own figures."""
    names: int = 1
    groups: dict[str, list[str]] = field(default_factory=dict)
    """If conditions stand side by side, the titles of each one's columns."""


def result_tables(report: Report, style: Style) -> list[Table]:
    groups = [report.comparisons] if style.side_by_side else [[each] for each in report.comparisons]
    tables = [_result_table(group, style) for group in groups]
    if style.caption is not None:
        for table, group in zip(tables, groups, strict=True):
            table.caption = f"{group[0].condition}: {style.caption}" if len(groups) > 1 else style.caption
    if style.classes:
        tables += [table for table in map(_class_table, report.comparisons) if table.rows]
    return tables


def choice_tables(report: Report) -> Iterator[Table]:
    """What `select` tried, with a table for each condition."""
    for condition, choices in map_reduce(report.choices, itemgetter("condition")).items():
        first = choices[0]
        metric = metric_named(first["metric"], metrics_of(choices))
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
        unit, seeds = _unit(first, first.get("evaluated_on", "validation")), ", ".join(map(str, first["seeds"]))
        caption = _sentence(condition, f"the settings tried, as {unit} (tuning seeds: {seeds}).")
        yield Table(caption, ["variant", "settings", metric.label, "chosen"], rows, names=2)


def _result_table(comparisons: list[Comparison], style: Style) -> Table:
    is_alike = all_equal((each.measure, each.baseline) for each in comparisons)
    require(is_alike, "--side_by_side needs conditions with one measure and one baseline")
    chosen = {each.condition: _chosen_columns(each, style) for each in comparisons}
    columns = [column for own in chosen.values() for column in own]
    names = dict.fromkeys(name for column in columns for name in column.cells)
    rows = [[name, *(column.cells.get(name, EMPTY) for column in columns)] for name in names]
    table = Table(_caption(comparisons, columns, style), ["variant", *(column.title for column in columns)], rows)
    if len(chosen) > 1:
        table.groups = {condition: [column.title for column in own] for condition, own in chosen.items()}
        table.header[1:] = [f"{condition}: {title}" for condition, own in table.groups.items() for title in own]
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


def _class_table(comparison: Comparison) -> Table:
    percent = comparison.metrics[0].format
    rows = [
        [variant.name, name, percent(best), percent(last), percent(last - best, "+")]
        for variant in comparison.variants
        for name, best, last in _classes_that_lost_most(variant)
        if best - last > ROUNDING
    ]
    caption = _sentence(comparison.condition, "the classes that lost most, in percent, as means over seeds.")
    return Table(caption, ["variant", "class", "best recall", "final recall", "change"], rows, names=2)


def _classes_that_lost_most(variant: Variant) -> list[tuple[Any, ...]]:
    """Each with its name, its best recall and its final recall."""
    recalls = defaultdict(list)
    for run in variant.runs.values():
        for each in run.get("per_class", []):
            if each["recall"] is not None:
                recalls[each["name"]].append((each["best_recall"], each["recall"]))
    means = [(name, *np.mean(own, axis=0)) for name, own in recalls.items()]
    return sorted(means, key=lambda mean: mean[2] - mean[1])[:MOST_CLASSES]


def _caption(comparisons: list[Comparison], columns: list[Column], style: Style) -> str:
    runs = [run for each in comparisons for run in each.runs]
    if not runs:
        return _sentence(comparisons[0].condition, "no run has finished.")
    unit = _unit(runs[0], " and ".join(sorted({run.get("evaluated_on", "") for run in runs})))
    counts = sorted({len(variant.runs) for each in comparisons for variant in each.finished})
    seeds = "1 seed" if counts == [1] else f"{' or '.join(map(str, counts))} seeds"
    condition = comparisons[0].condition if len(comparisons) == 1 else ""
    sentences = [_sentence(condition, f"{unit}, mean ± standard deviation over {seeds}.")]
    if "higher_is_better" in runs[0]:
        sentences.append(
            "The score is the final mean over the tasks, and positive forgetting is a change for the worse."
        )
    elif runs[0]["measure"] == "error":
        sentences.append("G is the final mean error over the tasks, and F its mean rise since each was learned.")
    sentences += dict.fromkeys(column.explanation for column in columns if column.explanation and column.figures)
    if style.bold:
        sentences.append("The best mean is marked.")
    return " ".join(sentences)


def _unit(results: dict[str, Any], split: str) -> str:
    if "higher_is_better" in results:
        better = "higher" if results["higher_is_better"] else "lower"
        return f"{split} {results['measure']} ({better} is better)".strip()
    return f"{split} accuracy in percent".strip() if results["measure"] == "accuracy" else "errors"


def _sentence(condition: str, words: str) -> str:
    return f"{condition}: {words}" if condition else f"{words[0].upper()}{words[1:]}"
