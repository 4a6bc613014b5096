"""The columns that a comparison can have, and which of them a table shows."""

import math
from dataclasses import dataclass

from cl_replay.experiments.estimates import LEVEL, MOST_SEEDS, POWER, Estimate, seeds_needed
from cl_replay.experiments.statistics import COSTS, Comparison, Variant
from cl_replay.results.metric_table import Metric

EMPTY = "-"


class Best(str):
    """A cell that is set in bold."""


@dataclass
class Column:
    title: str
    cells: dict[str, str]
    """The text of each cell, by the variant's name."""
    explanation: str = ""
    """A sentence for the caption."""

    @property
    def figures(self) -> list[str]:
        return [cell for cell in self.cells.values() if cell != EMPTY]


def columns_of(comparison: Comparison, bold: bool, detect: float | None) -> dict[str, Column]:
    """The columns, by the names that `--columns` takes. `detect` is in the table's unit."""
    variants, baseline, score = comparison.variants, comparison.baseline, comparison.metrics[0].key
    columns = {
        "seeds": Column("seeds", {v.name: str(len(v.runs)) for v in variants}),
        "pairs": Column("pairs", {v.name: str(len(v.differences[score].values) or EMPTY) for v in variants}),
    }
    for name, (key, label, unit) in COSTS.items():
        means = {v.name: unit * v.estimates[key].mean for v in variants}
        digits = 1 if any(0 < mean < 10 for mean in means.values()) else 0
        columns[name] = Column(
            label, {row: EMPTY if math.isnan(x) else f"{x:,.{digits}f}" for row, x in means.items()}
        )
    has_pairs = any(len(v.differences[score].values) > 1 for v in variants)
    precision = "with its 95% interval" if has_pairs else "and one pair gives no interval"
    for metric in comparison.metrics:
        key, label = metric.key, metric.label
        columns[key] = Column(label, {v.name: spread(v.estimates[key], metric) for v in variants})
        if bold:
            _mark_best(columns[key], variants, metric)
        columns[f"delta_{key}"] = Column(
            f"Δ {label}",
            {v.name: _interval(v.differences[key], metric) for v in variants},
            f"Δ is the difference from {baseline}, paired by seed, {precision}.",
        )
        columns[f"p_{key}"] = Column(
            f"Holm p, {label}",
            {v.name: _p_value(v.differences[key].adjusted_p) for v in variants},
            f"p is of the paired t-test against {baseline}, with Holm's correction over the variants.",
        )
        if detect:
            columns[f"needed_{key}"] = Column(
                f"seeds to detect {detect:g} in {label}",
                {v.name: _needed(detect / metric.unit, v.differences[key].deviation) for v in variants},
                f"Seeds to detect: how many a paired t-test at the {LEVEL:.0%} level needs to find a true "
                f"difference of that size from {baseline} with a chance of {POWER:.0%}, if the spread is as here.",
            )
    return columns


def usual_columns(comparison: Comparison, columns: dict[str, Column], everything: bool) -> list[str]:
    """The names of the default columns: the score, its difference, other metrics and the costs, unless empty."""
    score, others = comparison.metrics[0], [x for x in comparison.metrics[1:] if _is_shown(x, comparison)]
    names = ["seeds", score.key, f"delta_{score.key}"]
    if any(pairs not in (EMPTY, columns["seeds"].cells[name]) for name, pairs in columns["pairs"].cells.items()):
        names.append("pairs")
    if len(columns[f"p_{score.key}"].figures) > 1:
        names.append(f"p_{score.key}")
    names += [metric.key for metric in others if metric.headline or everything]
    if everything:
        names += [*(f"delta_{metric.key}" for metric in others if metric.headline), "samples"]
    names += ["seconds", "memory"]
    if set(columns["state"].figures) != {"0"}:
        names.append("state")
    return [name for name in names if columns[name].figures or name == score.key]


def spread(estimate: Estimate, metric: Metric) -> str:
    mean = metric.format(estimate.mean)
    return mean if math.isnan(estimate.deviation) else f"{mean} ± {metric.format(estimate.deviation)}"


def _is_shown(metric: Metric, comparison: Comparison) -> bool:
    # With test sets of one size, weighing by their sizes gives ACC again.
    if metric.also_takes == "test_sizes" and all(
        len(set(run.get("test_sizes", []))) < 2 for run in comparison.runs
    ):
        return False
    return metric.shown_in in (None, *(run.get("scenario") for run in comparison.runs))


def _interval(estimate: Estimate, metric: Metric) -> str:
    mean, low, high = (metric.format(x, "+") for x in (estimate.mean, *estimate.interval))
    return mean if math.isnan(estimate.margin) else f"{mean} [{low}, {high}]"


def _p_value(p: float) -> str:
    if math.isnan(p):
        return EMPTY
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _needed(difference: float, deviation: float) -> str:
    if not deviation > 0:
        return EMPTY
    count = seeds_needed(difference, deviation)
    return f"{count:,}" if count else f">{MOST_SEEDS:,}"


def _mark_best(column: Column, variants: list[Variant], metric: Metric) -> None:
    """Marks the cells that tie for the best mean as printed, among the variants that can be compared."""
    means = {
        variant.name: metric.sign * float(metric.format(variant.estimates[metric.key].mean))
        for variant in variants
        if variant.is_comparable and column.cells[variant.name] != EMPTY
    }
    column.cells |= {name: Best(column.cells[name]) for name, mean in means.items() if mean == max(means.values())}
