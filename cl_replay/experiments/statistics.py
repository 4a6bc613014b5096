"""Means over seeds, and differences paired by seed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cl_replay.errors import require_choice
from cl_replay.experiments.corrections import corrected_since
from cl_replay.experiments.estimates import Estimate, holm
from cl_replay.experiments.naming import flatten
from cl_replay.experiments.runs import Found, Record, has_diverged
from cl_replay.metric_table import Metric, metrics_of
from cl_replay.results_file import Results

COSTS = ("samples_trained", "train_seconds", "memory_bytes", "state_bytes", "parameters", "train_flops")
# Runs that differ in one of these answer different questions.
QUESTION = ("measure", "higher_is_better", "evaluated_on", "scenario", "class_order", "tasks")
# With these settings nothing reads the buffer, which is filled all the same.
NO_REPLAY = {
    "model": "Classifier",
    "model.replay": "Finetune",
    "model.objective": "CrossEntropy",
    "model.readout": "Head",
    "model.update": None,
    "model.reestimate_batch_norm": False,
}


@dataclass
class Variant:
    name: str
    runs: dict[int, Results]
    estimates: dict[str, Estimate] = field(default_factory=dict)
    differences: dict[str, Estimate] = field(default_factory=dict)
    adjusted_p: dict[str, float] = field(default_factory=dict)
    """The p-value of each difference, with Holm's correction over the variants of its condition."""

    def pairs_with(self, base: "Variant") -> list[tuple[Results, Results]]:
        return [(run, base.runs[seed]) for seed, run in self.runs.items() if seed in base.runs]


@dataclass
class Comparison:
    """The variants under one condition."""

    condition: str
    measure: str
    baseline: str
    variants: list[Variant]
    metrics: list[Metric]
    """The first is the score."""


@dataclass
class Report:
    comparisons: list[Comparison]
    notes: list[str]
    choices: list[dict[str, Any]] = field(default_factory=list)
    """What `select` tried and chose for each variant."""


def compare(found: Found, baseline: str | None = None) -> Report:
    records = [each for record in found.records for each in _by_readout(_without_idle_memory(record))]
    found = replace(found, records=records)
    names = list(dict.fromkeys(record.variant for record in found.records))
    if baseline is not None:
        require_choice("--baseline", baseline, names)
    report = Report([], [*found.problems, *_doubts_of_choices(found.choices)], found.choices)
    for condition in dict.fromkeys(record.condition for record in found.records):
        records = [record for record in found.records if record.condition == condition]
        notes: list[str] = []
        preferred = [baseline] if baseline else [found.baseline, "Concurrent", records[0].variant]
        report.comparisons.append(_compare_variants(condition, records, preferred, notes))
        report.notes += [f"{condition} / {note}" if condition else note for note in notes]
    readable = [record.results for record in found.records if record.results]
    versions = [results.get("versions", {}) for results in readable]
    mixed = sorted({name for each in versions for name in each if each[name] != versions[0].get(name)})
    if mixed:
        report.notes.append(f"These runs used different versions of {', '.join(mixed)}.")
    devices = {results["device"] for results in readable if results.get("device")}
    if len(devices) > 1:
        report.notes.append(f"These runs used different devices: {', '.join(sorted(devices))}.")
    return report


def only(report: Report, names: list[str]) -> Report:
    """These variants and the baseline. Holm's correction stays that over all which were tested."""
    known = dict.fromkeys(variant.name for each in report.comparisons for variant in each.variants)
    for name in names:
        require_choice("--only", name, known)
    comparisons = [
        replace(each, variants=[variant for variant in each.variants if variant.name in (*names, each.baseline)])
        for each in report.comparisons
    ]
    choices = [each for each in report.choices if each["variant"] in (*names, report.comparisons[0].baseline)]
    return replace(report, comparisons=[each for each in comparisons if each.variants], choices=choices)


def value(results: Results, metric: Metric) -> float:
    """A run's value of the metric, or NaN where it was not measured."""
    if not metric.stored:
        return float(metric.formula(np.array(results[metric.matrix], dtype=float)))
    return _stored(results, metric.key)


def _doubts_of_choices(choices: list[dict[str, Any]]) -> Iterator[str]:
    for choice in choices:
        name = " / ".join(filter(None, [choice["condition"], choice["variant"]]))
        if choice.get("evaluated_on") == "test":
            yield f"{name}: It was tuned on test data, since its function held none out: give that a `validation`."
        if choice["is_tie"]:
            yield f"{name}: Every point scored the same, so the grid may have no effect on this variant."
        for flag, edge in choice["edges"].items():
            chosen = choice["tried"][choice["chosen"]]["settings"][flag]
            yield f"{name}: The chosen {flag}, {chosen}, is the {edge} tried. A better one may lie beyond."


def _stored(results: Results, key: str) -> float:
    return math.nan if results.get(key) is None else results[key]


def _without_idle_memory(record: Record) -> Record:
    """A run that never read its buffer has not paid for one."""
    if record.results is None or record.results.get("forks") or record.results.get("inherited_tasks"):
        return record
    settings = flatten(record.results["settings"].get("model"), "model")
    if any(settings.get(name) != value for name, value in NO_REPLAY.items()):
        return record
    return replace(record, results=record.results | {"memory": None, "memory_bytes": 0})


def _by_readout(record: Record) -> list[Record]:
    """The run, and then each of its further readouts as a variant of its own."""
    results = record.results or {}
    if not results.get("readouts"):
        return [record]
    (first, _), *further = results["readouts"].items()
    notes = [*results["notes"], f"The row with no readout in brackets is by {first}."]
    records = [replace(record, results=results | {"notes": notes})]
    for name, own in further:
        by_readout = results | own | {"notes": [], "during": [], "per_class": []}
        records.append(replace(record, variant=f"{record.variant} ({name})", results=by_readout))
    return records


def _compare_variants(condition: str, records: list[Record], preferred: list[Any], notes: list[str]) -> Comparison:
    measure = next((record.results["measure"] for record in records if record.results), "accuracy")
    seeds = sorted({record.seed for record in records})
    metrics = metrics_of([each.results for each in records if each.results and each.results["measure"] == measure])
    variants = {}
    for name in dict.fromkeys(record.variant for record in records):
        runs = _usable(name, [record for record in records if record.variant == name], seeds, measure, notes)
        estimates = {m.key: Estimate.of([value(run, m) for run in runs.values()]) for m in metrics}
        estimates |= {key: Estimate.of([_stored(run, key) for run in runs.values()]) for key in COSTS}
        variants[name] = Variant(name, runs, estimates)
    base = next((variants[name] for name in preferred if name in variants), None)
    if base is None:
        notes.append(f"There is no variant {preferred[0]} to compare with.")
    for variant in variants.values():
        if base is not None and variant is not base:
            variant.differences = _paired(variant, base, metrics, notes)
    tested = [variant for variant in variants.values() if variant.differences]
    for metric in metrics:
        for variant, p in zip(tested, holm([each.differences[metric.key].p for each in tested]), strict=True):
            variant.adjusted_p[metric.key] = p
    return Comparison(condition, measure, base.name if base else "", list(variants.values()), metrics)


def _usable(
    name: str, records: list[Record], seeds: list[int], measure: str, notes: list[str]
) -> dict[int, Results]:
    runs: dict[int, Results] = {}
    remarks: dict[str, list[int]] = {}
    for record in records:
        if record.results is None:
            continue
        found = list(record.results.get("notes", []))
        if not record.results["complete"]:
            flatters = "Diverged, and left out, which flatters the mean of the other seeds."
            found = [flatters if has_diverged(record.folder) else "Unfinished, and left out."]
        elif record.results["measure"] != measure:
            found = [f"Not comparable, and left out: it measures {record.results['measure']}, not {measure}."]
        elif record.seed in runs:
            found = ["Run more than once; only the first counts."]
        elif changed := _other_content(record.results, runs):
            found = [f"Left out: its {changed} differs from that of the earlier seeds."]
        else:
            found += _doubts(record.results, runs)
            runs[record.seed] = record.results
            if math.isnan(value(record.results, metrics_of([record.results])[0])):
                is_measured = any(x is not None for x in record.results["matrix"][-1])
                found.append("Not evaluated on every task." if is_measured else "Not evaluated.")
        for remark in found:
            remarks.setdefault(remark, []).append(record.seed)
    if missing := [seed for seed in seeds if not any(r.seed == seed and r.results for r in records)]:
        remarks["Missing."] = missing
    notes += [f"{name}, {_seeds(which)}: {remark}" for remark, which in remarks.items()]
    return dict(sorted(runs.items()))


def _other_content(results: Results, earlier: dict[int, Results]) -> str | None:
    for other in earlier.values():
        for key, what in (("source_fingerprint", "data"), ("content", "code")):
            if key in results and key in other and results[key] != other[key]:
                return what
    return None


def _doubts(results: Results, earlier: dict[int, Results]) -> list[str]:
    """What has been corrected since this run, and what cannot be compared between it and the earlier seeds."""
    doubts, others = [], list(earlier.values())
    if corrected := corrected_since(results):
        doubts.append(
            f"From before a correction to {' and '.join(corrected)}, so it must be repeated: delete the folders "
            "of these runs and of any that tuned them, and train again."
        )
    if any(("content" in results) != ("content" in other) for other in others):
        doubts.append(
            "Only some seeds record their data's and their code's content, so a change would go unnoticed."
        )
    if others and len(results.get("forks", [])) > len(results.get("before_forks", [])):
        doubts.append("This fork does not record its parent, which may differ from that of the other seeds.")
    is_object = isinstance(flatten(results["settings"].get("data"), "data").get("data.benchmark"), dict)
    if is_object and any(other.get("data_fingerprint") != results.get("data_fingerprint") for other in others):
        doubts.append(
            "Its benchmark object holds other data than the earlier seeds', and may differ in more than its seed."
        )
    return doubts


def _paired(variant: Variant, base: Variant, metrics: Sequence[Metric], notes: list[str]) -> dict[str, Estimate]:
    pairs = variant.pairs_with(base)

    def differ(key: str) -> bool:
        return any(
            len(a["matrix"]) != len(b["matrix"]) if key == "tasks" else a.get(key) != b.get(key) for a, b in pairs
        )

    if reasons := [key for key in QUESTION if differ(key)]:
        notes.append(f"{variant.name}: Not comparable with {base.name}: they differ in {', '.join(reasons)}.")
        return {}
    if is_same := len(pairs) > 1 and all(a["matrix"] == b["matrix"] for a, b in pairs):
        notes.append(f"{variant.name}: Every seed has the same matrix as in {base.name}.")
    if differ("data_fingerprint"):
        notes.append(f"{variant.name}: Its data differs from that of {base.name}, so the difference includes that.")
    kept = [[sum(run.get("memory") or ()) for run in pair] for pair in pairs]
    if unequal := [(own, other) for own, other in kept if own and other and own != other]:
        notes.append(f"{variant.name}: It keeps {unequal[0][0]:,} samples, and {base.name} {unequal[0][1]:,}.")
    if len(pairs) < 2 and variant.runs and base.runs:
        notes.append(f"{variant.name}: An interval needs two or more seeds in common with {base.name}.")
    # Every metric inherits the rounding of the matrix's cells, however small it is itself.
    scale = max((abs(x or 0) for pair in pairs for run in pair for x in run["matrix"][-1]), default=0)
    differences = {m.key: Estimate.of([value(a, m) - value(b, m) for a, b in pairs], scale) for m in metrics}
    if differences[metrics[0].key].deviation == 0 and not is_same:
        notes.append(
            f"{variant.name}: Every seed differs from {base.name} by the same {metrics[0].label}, so there is no "
            "spread to test against, and the interval means nothing: add seeds."
        )
    return differences


def _seeds(seeds: list[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
