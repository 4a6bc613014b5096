"""Means over seeds, and differences paired by seed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from more_itertools import all_equal, map_reduce

from cl_replay.errors import require_choice
from cl_replay.experiments.corrections import corrected_since
from cl_replay.experiments.estimates import Estimate, holm
from cl_replay.experiments.naming import flatten, full_name, varying
from cl_replay.experiments.runs import Choice, Found, Record, state_of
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
# Runs that differ in one of these fields answer different questions, so they are not compared.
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
    """The results by seed.

    Each also has its number of `tasks`, and of `kept` samples (None if it never read them).
    """
    estimates: dict[str, Estimate]
    """The mean over seeds of each metric and each cost."""
    choice: Choice | None
    differences: dict[str, Estimate] = field(default_factory=dict)
    """Each metric's paired difference from the baseline. It has no values if the two cannot be compared."""
    is_comparable: bool = True


@dataclass
class Comparison:
    """The variants under one condition."""

    condition: str
    measure: str
    baseline: str
    variants: list[Variant]
    metrics: list[Metric]
    """The first metric is the score by which variants are ranked."""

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


def compare(found: Found, baseline: str | None = None, only: Sequence[str] = ()) -> Report:
    """Computes each variant's means and its paired differences from the baseline, within each condition.

    Args:
        found: The runs, from `find_runs`.
        baseline: The variant to compare with. By default it is the sweep's baseline, or `Concurrent`, or the first.
        only: If given, the report keeps only these variants and the baseline. Holm's correction still covers all.
    """
    records = [row for record in found.records for row in _rows_of(record)]
    for name in filter(None, [baseline, *only]):
        require_choice("--baseline or --only", name, dict.fromkeys(record.variant for record in records))
    report = Report([], list(found.problems))
    for condition, own in map_reduce(records, attrgetter("condition")).items():
        notes: list[str] = []
        comparison = _compare_variants(found, condition, own, baseline, notes)
        if only:
            comparison.variants = [v for v in comparison.variants if v.name in (*only, comparison.baseline)]
        report.comparisons.append(comparison)
        report.notes += [full_name(condition, note) for note in notes]
    return report


def value(results: Results, metric: Metric | Quantity) -> float:
    """A run's value of a metric or a cost, or NaN where it was not measured."""
    if isinstance(metric, Metric) and not metric.stored:
        return float(metric.formula(np.array(results[metric.matrix], dtype=float)))
    stored = results.get(metric.key)
    return math.nan if stored is None else stored


def _rows_of(record: Record) -> Iterator[Record]:
    """Yields a run, and then each of its further readouts as if it were a run of a separate variant."""
    if not (run := record.results):
        yield record
        return
    run = run | {"tasks": len(run["matrix"]), "kept": sum(run.get("memory") or [])}
    if _never_reads_its_buffer(run):
        run |= {"kept": None, "memory_bytes": 0}
    yield replace(record, results=run)
    for name, own in list(run.get("readouts", {}).items())[1:]:
        results = run | own | {"notes": [], "during": [], "per_class": []}
        yield replace(record, variant=f"{record.variant} ({name})", results=results)


def _never_reads_its_buffer(run: Results) -> bool:
    settings = flatten(run["settings"])
    has_parent = run.get("forks") or run.get("inherited_tasks")
    return not has_parent and all(settings.get(name) == plain for name, plain in NO_REPLAY.items())


def _compare_variants(
    found: Found, condition: str, records: list[Record], baseline: str | None, notes: list[str]
) -> Comparison:
    by_name = map_reduce(records, attrgetter("variant"))
    if not baseline:
        baseline = str(next(name for name in (found.baseline, "Concurrent", *by_name) if name in by_name))
    by_name.setdefault(baseline, [])  # If this condition lacks it, all of its seeds are missing.
    readable = [record.results for record in records if record.results]
    measure = readable[0]["measure"] if readable else "accuracy"
    metrics = metrics_of([run for run in readable if run["measure"] == measure])
    measured: list[Metric | Quantity] = [*metrics, *COSTS.values()]
    variants = {}
    for name, own in by_name.items():
        runs = _usable_runs(name, own, {record.seed for record in records}, measure, notes)
        estimates = {x.key: Estimate.of([value(run, x) for run in runs.values()]) for x in measured}
        variants[name] = Variant(name, runs, estimates, found.choices.get((condition, name)))
    for name, variant in variants.items():
        doubts = [*_doubts_of_choice(variant.choice), *_subtract(variant, variants[baseline], metrics)]
        notes += [f"{name}: {doubt}" for doubt in doubts]
    for metric in metrics:
        holm(variant.differences[metric.key] for variant in variants.values())
    if mixed := varying([{"device": run.get("device"), **run.get("versions", {})} for run in readable]):
        notes.append(f"These runs did not all use the same device and versions: they differ in {', '.join(mixed)}.")
    return Comparison(condition, measure, baseline, list(variants.values()), metrics)


def _usable_runs(
    name: str, records: list[Record], seeds: set[int], measure: str, notes: list[str]
) -> dict[int, Results]:
    """Returns one variant's runs by seed, and adds notes on any that are missing, left out or doubtful."""
    runs: dict[int, Results] = {}
    remarks = defaultdict(list)
    for record in records:
        if not (run := record.results):
            continue
        if reason := _reason_to_leave_out(record, run, runs, measure):
            remarks[reason].append(record.seed)
        else:
            runs[record.seed] = run
            for doubt in _doubts_of_run(run, runs):
                remarks[doubt].append(record.seed)
    if missing := seeds - {record.seed for record in records if record.results}:
        remarks["Missing."] = sorted(missing)
    for remark, which in remarks.items():
        notes.append(f"{name}, seed{'s' if which[1:] else ''} {', '.join(map(str, which))}: {remark}")
    return dict(sorted(runs.items()))


def _reason_to_leave_out(record: Record, run: Results, earlier: dict[int, Results], measure: str) -> str | None:
    if not run["complete"]:
        diverged = "Diverged, and left out, which flatters the mean of the other seeds."
        return diverged if state_of(record.folder) == "diverged" else "Unfinished, and left out."
    if run["measure"] != measure:
        return f"Not comparable, and left out: it measures {run['measure']}, not {measure}."
    if record.seed in earlier:
        return "Run more than once; only the first counts."
    for key, what in (("source_fingerprint", "data"), ("content", "code")):
        if not all_equal(each[key] for each in (run, *earlier.values()) if key in each):
            return f"Left out: its {what} differs from that of the earlier seeds."
    return None


def _doubts_of_run(run: Results, seeds: dict[int, Results]) -> Iterator[str]:
    yield from run.get("notes", [])
    for part in corrected_since(run):
        yield f"From before a correction to {part}. See 'Runs to repeat' in CHANGELOG.md."
    is_object = isinstance(flatten(run["settings"]).get("data.benchmark"), dict)
    if is_object and not all_equal(each.get("data_fingerprint") for each in seeds.values()):
        yield "Its benchmark object holds other data than the earlier seeds', and may differ in more than its seed."


def _doubts_of_choice(choice: Choice | None) -> Iterator[str]:
    if not choice:
        return
    if choice.get("evaluated_on") == "test":
        yield "It was tuned on test data. To hold out other data, set select.validation."
    if choice["is_tie"]:
        yield "Every point scored the same, so the grid may have no effect on this variant."
    for flag, edge in choice["edges"].items():
        chosen = choice["tried"][choice["chosen"]]["settings"][flag]
        yield f"The chosen {flag}, {chosen}, is the {edge} tried. A better one may lie beyond."


def _subtract(variant: Variant, base: Variant, metrics: list[Metric]) -> Iterator[str]:
    """Sets the variant's differences from the baseline, over the seeds that both have, and yields any warnings."""
    pairs = [
        (run, base.runs[seed]) for seed, run in variant.runs.items() if seed in base.runs and variant is not base
    ]
    if reasons := [key for key in QUESTION if any(a.get(key) != b.get(key) for a, b in pairs)]:
        yield f"Not comparable with {base.name}: they differ in {', '.join(reasons)}."
        variant.is_comparable, pairs = False, []
    if any(a.get("data_fingerprint") != b.get("data_fingerprint") for a, b in pairs):
        yield f"Its data differs from that of {base.name}, so the difference includes that."
    for a, b in pairs:
        if a["kept"] and b["kept"] and a["kept"] != b["kept"]:
            yield f"It keeps {a['kept']:,} samples, and {base.name} {b['kept']:,}."
            break
    # Every metric inherits the rounding of the matrix's cells, which are about as large as the score.
    score = metrics[0]
    scale = abs(base.estimates[score.key].mean)
    variant.differences = {
        m.key: Estimate.of([value(a, m) - value(b, m) for a, b in pairs], scale) for m in metrics
    }
    if variant.differences[score.key].deviation == 0:
        yield (
            f"Every seed differs from {base.name} by the same {score.label}, so there is no spread to test "
            "against, and the interval means nothing."
        )
