"""Means over seeds, and differences paired by seed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from more_itertools import map_reduce

from cl_replay.errors import require_choice
from cl_replay.experiments.corrections import corrected_since
from cl_replay.experiments.estimates import Estimate, holm
from cl_replay.experiments.naming import flatten, flatten_parts, varying
from cl_replay.experiments.runs import Found, Record, has_diverged
from cl_replay.results.file import Results
from cl_replay.results.metric_table import Metric, metrics_of


class Quantity(NamedTuple):
    """A field of the results, with its label and the factor by which it is multiplied to be shown."""

    key: str
    label: str
    unit: float = 1


COSTS = {
    "samples": Quantity("samples_trained", "samples"),
    "seconds": Quantity("train_seconds", "seconds"),
    "memory": Quantity("memory_bytes", "memory kB", 1e-3),
    "state": Quantity("state_bytes", "state kB", 1e-3),
    "parameters": Quantity("parameters", "parameters"),
    "flops": Quantity("train_flops", "GFLOPs", 1e-9),
}
# Runs that differ in one of these answer different questions.
QUESTION = ("higher_is_better", "evaluated_on", "scenario", "class_order", "tasks")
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
    """By seed. Each also says how many `tasks` it has, and how many samples it `kept` (None if it read none)."""
    estimates: dict[str, Estimate]
    """For each metric and each cost."""
    differences: dict[str, Estimate] = field(default_factory=dict)
    """For each metric. They have no values if this is the baseline, or cannot be compared with it."""
    is_comparable: bool = True


@dataclass
class Comparison:
    """The variants under one condition."""

    condition: str
    measure: str
    baseline: str
    variants: list[Variant]
    metrics: list[Metric]
    """The first is the score."""

    @property
    def finished(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.runs]

    @property
    def runs(self) -> list[Results]:
        return [run for variant in self.variants for run in variant.runs.values()]


@dataclass
class Report:
    comparisons: list[Comparison]
    notes: list[str]
    choices: list[dict[str, Any]]
    """What `select` tried and chose for each variant."""


def compare(found: Found, baseline: str | None = None) -> Report:
    records = [row for record in found.records for row in _rows_of(record)]
    if baseline is not None:
        require_choice("--baseline", baseline, dict.fromkeys(record.variant for record in records))
    report = Report([], [*found.problems, *_doubts_of_choices(found.choices)], found.choices)
    for condition, own in map_reduce(records, attrgetter("condition")).items():
        notes: list[str] = []
        preferred = [baseline] if baseline else [found.baseline, "Concurrent", own[0].variant]
        report.comparisons.append(_compare_variants(condition, own, preferred, notes))
        report.notes += [f"{condition} / {note}" if condition else note for note in notes]
    runs = [run for comparison in report.comparisons for run in comparison.runs]
    devices = [{"device": run["device"]} for run in runs if run.get("device")]
    if mixed := varying([*devices, *(run.get("versions", {}) for run in runs)]):
        report.notes.append(
            f"These runs did not all use the same device and versions: they differ in {', '.join(mixed)}."
        )
    return report


def only(report: Report, names: list[str]) -> Report:
    """These variants and the baseline. Holm's correction stays that over all which were tested."""
    known = dict.fromkeys(variant.name for each in report.comparisons for variant in each.variants)
    for name in names:
        require_choice("--only", name, known)
    for each in report.comparisons:
        each.variants = [variant for variant in each.variants if variant.name in (*names, each.baseline)]
    choices = [each for each in report.choices if each["variant"] in (*names, report.comparisons[0].baseline)]
    return Report([each for each in report.comparisons if each.variants], report.notes, choices)


def value(results: Results, metric: Metric | Quantity) -> float:
    """A run's value of a metric or a cost, or NaN where it was not measured."""
    if isinstance(metric, Metric) and not metric.stored:
        return float(metric.formula(np.array(results[metric.matrix], dtype=float)))
    stored = results.get(metric.key)
    return math.nan if stored is None else stored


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


def _rows_of(record: Record) -> list[Record]:
    """A run, and then each of its further readouts as a variant of its own."""
    if record.results is None:
        return [record]
    run: Results = record.results | {
        "tasks": len(record.results["matrix"]),
        "kept": sum(record.results.get("memory") or []),
    }
    if _never_reads_its_buffer(run):
        run |= {"kept": None, "memory_bytes": 0}
    rows = [replace(record, results=run)]
    if run.get("readouts"):
        (first, _), *further = run["readouts"].items()
        run["notes"] = [*run["notes"], f"The row with no readout in brackets is by {first}."]
        for name, own in further:
            results = run | own | {"readout": name, "notes": [], "during": [], "per_class": []}
            rows.append(replace(record, variant=f"{record.variant} ({name})", results=results))
    return rows


def _never_reads_its_buffer(run: Results) -> bool:
    settings = flatten(run["settings"].get("model"), "model")
    has_parent = run.get("forks") or run.get("inherited_tasks")
    return not has_parent and all(settings.get(name) == plain for name, plain in NO_REPLAY.items())


def _compare_variants(condition: str, records: list[Record], preferred: list[Any], notes: list[str]) -> Comparison:
    readable = [record.results for record in records if record.results]
    measure = readable[0]["measure"] if readable else "accuracy"
    metrics = metrics_of([run for run in readable if run["measure"] == measure])
    measured: list[Metric | Quantity] = [*metrics, *COSTS.values()]
    variants = {}
    for name, own in map_reduce(records, attrgetter("variant")).items():
        runs = _usable_runs(own, {record.seed for record in records}, measure, notes)
        estimates = {x.key: Estimate.of([value(run, x) for run in runs.values()]) for x in measured}
        variants[name] = Variant(name, runs, estimates)
    baseline = next((name for name in preferred if name in variants), "")
    if not baseline:
        notes.append(f"There is no variant {preferred[0]} to compare with.")
    for name, variant in variants.items():
        pairs = _pairs(variant, variants[baseline], notes) if baseline and name != baseline else []
        # Every metric inherits the rounding of the matrix's cells, however small it is itself.
        scale = max((abs(x or 0) for _, base in pairs for x in base["matrix"][-1]), default=0)
        variant.differences = {
            m.key: Estimate.of([value(a, m) - value(b, m) for a, b in pairs], scale) for m in metrics
        }
        if variant.differences[metrics[0].key].deviation == 0:
            notes.append(
                f"{name}: Every seed differs from {baseline} by the same {metrics[0].label}, so there is no "
                "spread to test against, and the interval means nothing."
            )
    for metric in metrics:
        holm(variant.differences[metric.key] for variant in variants.values())
    return Comparison(condition, measure, baseline, list(variants.values()), metrics)


def _usable_runs(records: list[Record], seeds: set[int], measure: str, notes: list[str]) -> dict[int, Results]:
    """One variant's runs by their seeds. Notes name those that are missing, left out or in doubt."""
    runs: dict[int, Results] = {}
    remarks = defaultdict(list)
    for record in records:
        if (run := record.results) is None:
            continue
        reason = _reason_to_leave_out(record, run, runs, measure)
        for remark in [reason] if reason else _doubts(run, list(runs.values())):
            remarks[remark].append(record.seed)
        if not reason:
            runs[record.seed] = run
    if missing := seeds - {record.seed for record in records if record.results}:
        remarks["Missing."] = sorted(missing)
    for remark, which in remarks.items():
        notes.append(f"{records[0].variant}, seed{'s' if which[1:] else ''} {', '.join(map(str, which))}: {remark}")
    return dict(sorted(runs.items()))


def _reason_to_leave_out(record: Record, run: Results, earlier: dict[int, Results], measure: str) -> str | None:
    if not run["complete"]:
        diverged = "Diverged, and left out, which flatters the mean of the other seeds."
        return diverged if has_diverged(record.folder) else "Unfinished, and left out."
    if run["measure"] != measure:
        return f"Not comparable, and left out: it measures {run['measure']}, not {measure}."
    if record.seed in earlier:
        return "Run more than once; only the first counts."
    for key, what in (("source_fingerprint", "data"), ("content", "code")):
        if key in run and any(other.get(key, run[key]) != run[key] for other in earlier.values()):
            return f"Left out: its {what} differs from that of the earlier seeds."
    return None


def _doubts(run: Results, earlier: list[Results]) -> Iterator[str]:
    yield from run.get("notes", [])
    if None in run["matrix"][-1]:
        yield "Not evaluated on every task."
    for part in corrected_since(run):
        yield f"From before a correction to {part}. The manual's 'Runs to repeat' says whether to train it again."
    if any(("content" in run) != ("content" in other) for other in earlier):
        yield "Only some seeds record their data's and their code's content, so a change would go unnoticed."
    is_object = isinstance(flatten_parts(run["settings"]).get("data.benchmark"), dict)
    if is_object and any(other.get("data_fingerprint") != run.get("data_fingerprint") for other in earlier):
        yield "Its benchmark object holds other data than the earlier seeds', and may differ in more than its seed."


def _pairs(variant: Variant, base: Variant, notes: list[str]) -> list[tuple[Results, Results]]:
    """The two variants' runs for each seed that both have, or none if they cannot be compared."""
    pairs = [(run, base.runs[seed]) for seed, run in variant.runs.items() if seed in base.runs]

    def differ(key: str) -> bool:
        return any(a.get(key) != b.get(key) for a, b in pairs)

    if reasons := list(filter(differ, QUESTION)):
        notes.append(f"{variant.name}: Not comparable with {base.name}: they differ in {', '.join(reasons)}.")
        variant.is_comparable = False
        return []
    if differ("data_fingerprint"):
        notes.append(f"{variant.name}: Its data differs from that of {base.name}, so the difference includes that.")
    for a, b in pairs:
        if a["kept"] and b["kept"] and a["kept"] != b["kept"]:
            notes.append(f"{variant.name}: It keeps {a['kept']:,} samples, and {base.name} {b['kept']:,}.")
            break
    if len(pairs) < 2 and variant.runs and base.runs:
        notes.append(f"{variant.name}: An interval needs two or more seeds in common with {base.name}.")
    return pairs
