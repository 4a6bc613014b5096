"""The columns that a comparison can have."""

import math
from dataclasses import dataclass, field

from cl_replay.experiments.estimates import MOST_SEEDS, Estimate, seeds_needed
from cl_replay.experiments.statistics import Comparison, Variant
from cl_replay.metric_table import Metric

COST_COLUMNS = {
    "samples": ("samples", "samples_trained", 1),
    "seconds": ("seconds", "train_seconds", 1),
    "memory": ("memory kB", "memory_bytes", 1000),
    "state": ("state kB", "state_bytes", 1000),
    "parameters": ("parameters", "parameters", 1),
    "flops": ("GFLOPs", "train_flops", 1e9),
}


@dataclass
class Column:
    title: str
    cells: list[str]
    """A cell for each variant."""
    best: list[int] = field(default_factory=list)


def columns_of(comparison: Comparison, detect: float | None = None) -> dict[str, Column]:
    """The columns, by the names that `--columns` takes. `detect` is in the table's unit."""
    variants, first = comparison.variants, comparison.metrics[0].key
    columns = {"seeds": Column("seeds", [str(len(v.runs)) for v in variants])}
    for metric in comparison.metrics:
        cells = [spread(v.estimates[metric.key], metric) for v in variants]
        columns[metric.key] = Column(metric.label, cells, _best(comparison, metric))
    for name, (title, key, unit) in COST_COLUMNS.items():
        means = [v.estimates[key].mean for v in variants]
        digits = int(name in ("seconds", "flops") and any(mean / unit < 10 for mean in means))
        columns[name] = Column(title, ["-" if math.isnan(x) else f"{x / unit:,.{digits}f}" for x in means])
    pairs = [str(v.differences[first].count) if v.differences else "-" for v in variants]
    columns["pairs"] = Column("pairs", pairs)
    for metric in comparison.metrics:
        key, label = metric.key, metric.label
        differences = [v.differences.get(key) for v in variants]
        columns[f"delta_{key}"] = Column(f"Δ {label}", [_interval(each, metric) for each in differences])
        columns[f"p_{key}"] = Column(f"Holm p, {label}", [_p(v.adjusted_p.get(key, math.nan)) for v in variants])
        if detect is not None:
            cells = [_needed(each, detect / metric.unit) for each in differences]
            columns[f"needed_{key}"] = Column(f"seeds to detect {detect:g} in {label}", cells)
    return columns


def usual_columns(comparison: Comparison) -> list[str]:
    """The answer first: the score and its difference, then the other headline metrics and the cost."""
    variants, (score, *others) = comparison.variants, shown_metrics(comparison)
    names, is_paired = ["seeds", score.key], any(v.differences for v in variants)
    names += [f"delta_{score.key}"] * is_paired
    if any(v.differences and v.differences[score.key].count != len(v.runs) for v in variants):
        names.append("pairs")
    if sum(not math.isnan(v.adjusted_p.get(score.key, math.nan)) for v in variants) > 1:
        names.append(f"p_{score.key}")
    known = {key for v in variants for key, estimate in v.estimates.items() if not math.isnan(estimate.mean)}
    names += [metric.key for metric in others if metric.headline and metric.key in known]
    names += [name for name in ("seconds", "memory") if COST_COLUMNS[name][1] in known]
    return names + ["state"] * any(v.estimates["state_bytes"].mean > 0 for v in variants)


def all_columns(comparison: Comparison) -> list[str]:
    variants, metrics = comparison.variants, shown_metrics(comparison)
    names = ["seeds", *(metric.key for metric in metrics), "samples", "seconds"]
    if any(not math.isnan(v.estimates["memory_bytes"].mean) for v in variants):
        names.append("memory")
    if any(v.estimates["state_bytes"].mean > 0 for v in variants):
        names.append("state")
    if any(v.differences for v in variants):
        names += ["pairs", *(f"delta_{metric.key}" for metric in metrics if metric.headline)]
    if sum(not math.isnan(v.adjusted_p.get(metrics[0].key, math.nan)) for v in variants) > 1:
        names.append(f"p_{metrics[0].key}")
    return names


def shown_metrics(comparison: Comparison) -> list[Metric]:
    runs = [run for variant in comparison.variants for run in variant.runs.values()]
    scenarios = {run.get("scenario") for run in runs} or {None}
    shown = [metric for metric in comparison.metrics if any(map(metric.is_shown_in, scenarios))]
    if all(len(set(run.get("test_sizes", []))) < 2 for run in runs):
        # With test sets of one size, weighing by them gives ACC again.
        shown = [metric for metric in shown if metric.also_takes != "test_sizes"]
    return [m for m in shown if m.also_takes != "during" or any(run.get("during") for run in runs)]


def spread(estimate: Estimate, metric: Metric) -> str:
    mean, deviation = metric.format(estimate.mean), metric.format(estimate.deviation)
    return mean if math.isnan(estimate.deviation) else f"{mean} ± {deviation}"


def _interval(estimate: Estimate | None, metric: Metric) -> str:
    if estimate is None:
        return "-"
    mean, low, high = (metric.format(x, "+") for x in (estimate.mean, estimate.low, estimate.high))
    return mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"


def _p(value: float) -> str:
    return "-" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def _needed(estimate: Estimate | None, difference: float) -> str:
    if estimate is None or not estimate.deviation > 0:
        return "-"
    count = seeds_needed(difference, estimate.deviation)
    return f"{count:,}" if count else f">{MOST_SEEDS:,}"


def _best(comparison: Comparison, metric: Metric) -> list[int]:
    """The rows that tie for the best mean as printed. A variant not comparable with the baseline is out."""

    def competes(variant: Variant) -> bool:
        is_comparable = bool(variant.differences) or comparison.baseline in ("", variant.name)
        return is_comparable and not math.isnan(variant.estimates[metric.key].mean)

    scores = {
        row: metric.sign * float(metric.format(variant.estimates[metric.key].mean))
        for row, variant in enumerate(comparison.variants)
        if competes(variant)
    }
    return [row for row, score in scores.items() if score == max(scores.values())]
