"""Collects a run's results for `results.json`, and formats them for the terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from tabulate import tabulate

from cl_replay.common.devices import device_name
from cl_replay.common.files import printable
from cl_replay.results.file import Results, as_results
from cl_replay.results.metric_table import MATRIX, NEXT, Metric
from cl_replay.training.classification import per_class
from cl_replay.training.continual import ContinualModule

LIBRARIES = ("torchvision", "lightning", "avalanche-lib", "imagecorruptions-imaug")


def collect_results(module: ContinualModule) -> Results:
    metrics, device = module.run_metrics, module.trainer.strategy.root_device
    by_readout = [metrics.of(prefix) | metrics.matrices(prefix) for prefix in metrics.prefixes]
    fields = {
        "complete": module.finished,
        "measure": module.measure,
        "further_metrics": dict(module.asked_metrics),
        "seed": module.seed,
        **by_readout[0],
        **{name: x for name, x in vars(module.history).items() if name not in ("other_matrices", "best_recalls")},
        **module.stream.facts(),
        "memory": module.memory.sizes,
        "memory_bytes": module.memory_bytes(),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "notes": _notes(module),
        "device": device.type,
        "device_name": device_name(device),
        "processes": module.trainer.world_size,
        "data_fingerprint": module.stream.fingerprint,
        "content": module.content,
        "settings": module.settings,
    }
    if len(by_readout) > 1:
        fields["readouts"] = dict(zip(metrics.readouts, by_readout, strict=True))
    return as_results(fields, *LIBRARIES)


def format_results(module: ContinualModule) -> Iterator[str]:
    """The lines that `fit` prints at its end."""
    count, metrics = len(module.stream.sizes), module.run_metrics
    if module.stream.facts().get("inherited_tasks") == count:
        # An extension that only removes samples has measured nothing.
        yield from (f"Note: {note}" for note in module.stream.summary.warnings)
        return
    known = metrics.of()
    looks_forward = module.stream.looks_forward and known.get(NEXT.key) is not None
    if looks_forward:
        yield (
            f"{NEXT.title} {NEXT.format(known[NEXT.key])}: the mean accuracy on each task before training on it. "
            f"On the latest task it was {NEXT.format(module.history.next_accuracies[-1])}."
        )
    for readout, prefix in zip(metrics.readouts, metrics.prefixes, strict=True):
        values, matrix = metrics.of(prefix), metrics.matrices(prefix)[MATRIX]
        by_readout = f", by {readout}" if len(metrics.readouts) > 1 else ""
        if looks_forward or count == 1:
            if shown := [x for x in _shown(module) if x.headline and x != NEXT and values[x.key] is not None]:
                yield f"{_title(module)}{by_readout}: {_figures(shown, values)}"
            continue
        rows = [[f"after task {task}", *map(metrics.stored[0].format, row)] for task, row in enumerate(matrix)]
        yield f"{_title(module)} on each task{by_readout}:"
        yield text_table([["", *range(count)], *rows])
        shown = [x for x in _shown(module) if x != NEXT or values[x.key] is not None]
        yield from (_figures(line, values) for _, line in groupby(shown, attrgetter("on_request")))
    if lowest := per_class.lowest_recalls(module.history):
        yield f"Lowest recall: {printable(lowest)}"
    if not module.finished:
        yield f"Unfinished: {module.cursor.task} of {count} tasks are done."
    yield from (f"Note: {note}" for note in _notes(module))


def format_metrics(module: ContinualModule, values: Mapping[str, float]) -> Iterator[str]:
    """The lines that `cl-replay test` prints, given the values that it logged. Each readout has a column."""
    cursor, metrics = module.cursor, module.run_metrics
    shown = [metric for metric in _shown(module) if metric.of_last_row]
    for task in range(cursor.task):
        shown.append(replace(shown[0], key=f"{module.measure}/task_{task}", label=f"task {task}"))
    rows = [
        [
            x.label,
            *(x.format(values.get(f"{module.evaluated_split}/{prefix}{x.key}")) for prefix in metrics.prefixes),
        ]
        for x in shown
    ]
    yield f"{_title(module)}:"
    yield text_table([["", *metrics.readouts], *rows] if len(metrics.readouts) > 1 else rows)
    if not module.finished:
        yield f"Unfinished: {cursor.task} of {len(module.stream.sizes)} tasks are done and measured."
    yield from (f"Note: {warning}" for warning in module.stream.warnings())
    if cursor.stage or cursor.epoch:
        yield f"These weights are from inside task {cursor.task}, so the run's matrix differs."


def text_table(rows: Iterable[Sequence[Any]]) -> str:
    """A plain table whose first column is aligned to the left, and whose others are aligned to the right."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=["left"], stralign="right")


def _figures(metrics: Iterable[Metric], values: Mapping[str, float | None]) -> str:
    return "   ".join(f"{metric.label} {metric.format(values[metric.key])}" for metric in metrics)


def _shown(module: ContinualModule) -> list[Metric]:
    """The metrics to print. In linear runs their labels are single letters, so their keys are printed instead."""
    shown = [metric for metric in module.run_metrics.stored if metric.is_shown_in(module.scenario)]
    return shown if module.measure == "accuracy" else [replace(metric, label=metric.key) for metric in shown]


def _title(module: ContinualModule) -> str:
    split = module.stream.evaluated_on
    if module.measure == "accuracy":
        return f"{split.capitalize()} accuracy in percent"
    return f"Mean squared {split} error" if split else module.measure.capitalize()


def _notes(module: ContinualModule) -> list[str]:
    notes = module.notes()
    if module.finished:
        notes += module.replay.notes(module.learner.plans)
    if module.trainer.fast_dev_run:
        notes.append("fast_dev_run cut every stage short, so these numbers mean nothing.")
    return notes
