"""A run's results, as `results.json` holds them and as they are printed."""

from tabulate import tabulate

from cl_replay.common.devices import device_name
from cl_replay.results.file import Results, as_results
from cl_replay.results.metric_table import MATRIX, Metric
from cl_replay.training.classification import per_class
from cl_replay.training.continual import ContinualModule

LIBRARIES = ("torchvision", "lightning", "avalanche-lib", "imagecorruptions-imaug")


def collect_results(module: ContinualModule) -> Results:
    metrics, device = module.run_metrics, module.trainer.strategy.root_device
    matrices = [metrics.matrices(prefix) for prefix in metrics.prefixes]
    by_readout = [metrics.of(each, prefix) | each for prefix, each in zip(metrics.prefixes, matrices, strict=True)]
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


def format_results(module: ContinualModule) -> str:
    """What `fit` prints at its end."""
    count, metrics, lines = len(module.stream.sizes), module.run_metrics, []
    if getattr(module.stream, "first_task", 0) == count:  # An extension that only removes has measured nothing.
        return "\n".join(f"Note: {note}" for note in module.stream.summary.warnings)
    for readout, prefix in zip(metrics.readouts, metrics.prefixes, strict=True):
        matrices = metrics.matrices(prefix)
        values = metrics.of(matrices, prefix)
        rows = [
            [f"after task {task}", *map(metrics.stored[0].format, x)] for task, x in enumerate(matrices[MATRIX])
        ]
        by_readout = f", by {readout}" if len(metrics.readouts) > 1 else ""
        lines += [f"{_title(module)} on each task{by_readout}:", text_table([["", *map(str, range(count))], *rows])]
        for asked in (None, *module.asked_metrics):
            shown = [metric for metric in _shown(module) if metric.on_request == asked]
            lines.append("   ".join(f"{_label(x, module)} {x.format(values[x.key])}" for x in shown))
    lines += per_class.summary(module.history)
    if not module.finished:
        lines.append(f"Unfinished: {module.cursor.task} of {count} tasks are done.")
    return "\n".join([*lines, *(f"Note: {note}" for note in _notes(module))])


def format_metrics(module: ContinualModule, values: dict[str, float]) -> str:
    """What `test` prints: a row for each metric and task, and a column for each readout."""
    cursor, metrics = module.cursor, module.run_metrics
    shown = [(metric.key, _label(metric, module), metric) for metric in _shown(module) if metric.of_last_row]
    shown += [(f"{module.measure}/task_{task}", f"task {task}", shown[0][2]) for task in range(cursor.task)]
    rows = [
        [label, *(metric.format(values.get(x + key)) for x in metrics.prefixes)] for key, label, metric in shown
    ]
    heading = [["", *metrics.readouts]] if len(metrics.readouts) > 1 else []
    lines = [f"{_title(module)}:", text_table(heading + rows)]
    if not module.finished:
        lines.append(f"Unfinished: {cursor.task} of {len(module.stream.sizes)} tasks are done and measured.")
    lines += [f"Note: {warning}" for warning in module.stream.warnings()]
    if cursor.stage or cursor.epoch:
        lines.append(f"These weights are from inside task {cursor.task}, so the run's matrix differs.")
    return "\n".join(lines)


def text_table(rows: list[list[str]]) -> str:
    """With labels on the left, and figures on the right."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=["left"], stralign="right")


def _shown(module: ContinualModule) -> list[Metric]:
    return [metric for metric in module.run_metrics.stored if metric.is_shown_in(module.scenario)]


def _label(metric: Metric, module: ContinualModule) -> str:
    return metric.label if module.measure == "accuracy" else metric.key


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
