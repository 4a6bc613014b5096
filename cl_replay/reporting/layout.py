"""A report as tables of plain text, which each format then writes in its own way."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cl_replay.errors import require, require_choice
from cl_replay.experiments.estimates import LEVEL, POWER, ROUNDING, Estimate
from cl_replay.experiments.statistics import Comparison, Report
from cl_replay.metric_table import metric_named, metrics_of
from cl_replay.reporting.columns import Column, all_columns, columns_of, spread, usual_columns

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
    """Each begins with `names` cells of users' text, and goes on with figures."""
    names: int = 1
    bold: set[tuple[int, int]] = field(default_factory=set)
    groups: list[tuple[str, int]] = field(default_factory=list)
    """Titles above the columns of figures, each with how many it spans."""

    @property
    def flat_header(self) -> list[str]:
        """For a format in which no cell spans others."""
        above = [""] * self.names + [f"{title}: " for title, span in self.groups for _ in range(span)]
        return [a + b for a, b in zip(above, self.header, strict=True)] if self.groups else self.header


def result_tables(report: Report, style: Style = Style()) -> list[Table]:
    if not style.side_by_side or len(report.comparisons) == 1:
        tables = [_table([each], style, len(report.comparisons) > 1) for each in report.comparisons]
        return tables + (class_tables(report) if style.classes else [])
    is_alike = len({(each.measure, each.baseline) for each in report.comparisons}) == 1
    require(is_alike, "--side_by_side needs conditions with one measure and one baseline")
    return [_table(report.comparisons, style, False), *(class_tables(report) if style.classes else [])]


def choice_tables(report: Report) -> list[Table]:
    """What `select` tried, with a table for each condition."""
    by_condition: dict[str, list[dict[str, Any]]] = {}
    for choice in report.choices:
        by_condition.setdefault(choice["condition"], []).append(choice)
    tables = []
    for condition, choices in by_condition.items():
        seeds = ", ".join(map(str, choices[0]["seeds"]))
        metric = metric_named(choices[0]["metric"], metrics_of(choices))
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
        unit = _unit(choices[0], choices[0].get("evaluated_on", "validation"))
        text = f"{condition + ': t' if condition else 'T'}he settings tried, as {unit} (tuning seeds: {seeds})."
        header = ["variant", "settings", metric.label, "chosen"]
        tables.append(Table(text, header, rows, names=2))
    return tables


def class_tables(report: Report) -> list[Table]:
    """For each condition, the classes whose recall has fallen furthest from its best."""
    tables = []
    for comparison in report.comparisons:
        rows, percent = [], comparison.metrics[0].format
        for variant in comparison.variants:
            recalls: dict[str, list[tuple[float, float]]] = {}
            for each in (each for run in variant.runs.values() for each in run.get("per_class", [])):
                if each["recall"] is not None:
                    recalls.setdefault(each["name"], []).append((each["best_recall"], each["recall"]))
            means: list[Any] = [(name, *np.mean(own, axis=0)) for name, own in recalls.items()]
            for name, best, last in sorted(means, key=lambda mean: mean[2] - mean[1])[:MOST_CLASSES]:
                figures = [percent(best), percent(last), percent(last - best, "+")]
                rows += [[variant.name, name, *figures]] * bool(best - last > ROUNDING)
        text = f"{comparison.condition + ': t' if comparison.condition else 'T'}he classes that lost most"
        header = ["variant", "class", "best recall", "final recall", "change"]
        tables += [Table(f"{text}, in percent, as means over seeds.", header, rows, names=2)] * bool(rows)
    return tables


def _table(comparisons: list[Comparison], style: Style, is_one_of_several: bool) -> Table:
    variants = list(dict.fromkeys(variant.name for each in comparisons for variant in each.variants))
    table, shown = Table("", ["variant"], [[name] for name in variants]), list[str]()
    for comparison in comparisons:
        columns, own = _chosen_columns(comparison, style), [variant.name for variant in comparison.variants]
        for column in columns.values():
            table.bold |= {(variants.index(own[row]), len(table.header)) for row in column.best if style.bold}
            table.header.append(column.title)
            by_name = dict(zip(own, column.cells, strict=True))
            for row in table.rows:
                row.append(by_name.get(row[0], "-"))
        table.groups += [(comparison.condition, len(columns))] * (len(comparisons) > 1)
        shown += columns
    for place, name in enumerate(shown if style.columns and not is_one_of_several else (), 1):
        if all(row[place] == "-" for row in table.rows) and shown.count(name) == 1:
            table.caption += f" These runs have no figures for {name}."
    table.caption = _caption(comparisons, shown, style) + table.caption
    if style.caption is not None:
        table.caption = f"{comparisons[0].condition}: {style.caption}" if is_one_of_several else style.caption
    return table


def _chosen_columns(comparison: Comparison, style: Style) -> dict[str, Column]:
    columns, first = columns_of(comparison, style.detect), comparison.metrics[0].key
    names = list(style.columns or ([first, f"delta_{first}"] if style.side_by_side else usual_columns(comparison)))
    names = all_columns(comparison) if names == ["all"] else names
    for name in names:
        require(style.detect or not name.startswith("needed_"), f"the column {name} needs --detect")
        require("," not in name, f"--columns takes names with spaces between them, not {name!r}")
        require_choice("--columns", name, columns)
    if style.detect and not any(name.startswith("needed_") for name in names):
        names.append(f"needed_{first}")
    return {name: columns[name] for name in names}


def _unit(results: dict[str, Any], split: str) -> str:
    if "higher_is_better" in results:
        better = "higher" if results["higher_is_better"] else "lower"
        return f"{split} {results['measure']} ({better} is better)".strip()
    return f"{split} accuracy in percent".strip() if results["measure"] == "accuracy" else "errors"


def _caption(comparisons: list[Comparison], shown: list[str], style: Style) -> str:
    first, variants = comparisons[0], [variant for each in comparisons for variant in each.variants]
    splits = " and ".join(sorted({run.get("evaluated_on", "") for v in variants for run in v.runs.values()}))
    described = next((run for variant in variants for run in variant.runs.values()), {"measure": first.measure})
    unit = _unit(described, splits)
    text = f"{first.condition}: {unit}" if first.condition and len(comparisons) == 1 else unit[0].upper() + unit[1:]
    counts = sorted({len(variant.runs) for variant in variants})
    seeds = "seeds" if "seeds" in shown else f"{' or '.join(map(str, counts))} seed{'s' * (counts != [1])}"
    sentences = [f"{text}, mean ± standard deviation over {seeds}."]
    explanations = {
        "delta_": f"Δ is the difference from {first.baseline}, paired by seed, with its 95% interval.",
        "p_": f"p is of the paired t-test against {first.baseline}, with Holm's correction over the variants.",
        "needed_": f"Seeds to detect: how many a paired t-test at the {LEVEL:.0%} level needs to find a true "
        f"difference of that size from {first.baseline} with a chance of {POWER:.0%}, if the spread is as here.",
    }
    if "higher_is_better" in described:
        sentences.append(
            "The score is the final mean over the tasks, and positive forgetting is a change for the worse."
        )
    elif first.measure == "error":
        sentences.append("G is the final mean error over the tasks, and F its mean rise since each was learned.")
    for start, words in explanations.items():
        if first.baseline and any(name.startswith(start) for name in shown):
            sentences.append(words)
    return " ".join([*sentences, *["The best mean is marked."] * style.bold])
