"""A run's results, as `results.json` holds them and as they are printed."""

from cl_replay.devices import device_name
from cl_replay.metric_table import MATRIX, Metric
from cl_replay.results_file import Results, as_results
from cl_replay.training.classification import per_class
from cl_replay.training.continual import ContinualModule

LIBRARIES = ("torchvision", "lightning", "avalanche-lib", "imagecorruptions-imaug")


def collect_results(module: ContinualModule) -> Results:
    history = {
        name: x for name, x in vars(module.history).items() if name not in ("other_matrices", "best_recalls")
    }
    fields = {
        "complete": module.finished,
        "measure": module.measure,
        "further_metrics": dict(module.asked_metrics),
        "seed": module.seed,
        **module.metrics(),
        **module.matrices(),
        **history,
        **module.stream.facts(),
        "memory": module.memory.sizes,
        "memory_bytes": module.memory_bytes(),
        "parameters": module.count_parameters(),
        "notes": _notes(module),
        "device": module.trainer.strategy.root_device.type,
        "device_name": device_name(module.trainer.strategy.root_device),
        "processes": module.trainer.world_size,
        "data_fingerprint": module.stream.fingerprint,
        "content": module.content,
        "settings": module.settings(),
    }
    results = as_results(fields, *LIBRARIES)
    if len(module.readout_names) > 1:
        matrices = {name: module.matrices(name) for name in module.readout_names}
        results["readouts"] = {name: module.run_metrics.of(own, name) | own for name, own in matrices.items()}
    return results


def format_results(module: ContinualModule) -> str:
    count, score = len(module.stream.sizes), module.stored_metrics[0]
    lines = []
    if getattr(module.stream, "first_task", 0) == count:  # An extension that only removes has measured nothing.
        return "\n".join(f"Note: {note}" for note in module.stream.summary.warnings)
    for readout in module.readout_names:
        matrices = module.matrices(readout)
        by_readout = f", by {readout}" if len(module.readout_names) > 1 else ""
        lines.append(f"{_title(module)} on each task{by_readout}:")
        rows = [[score.format(x) for x in row] for row in matrices[MATRIX]]
        width = max([9, *(len(cell) + 2 for row in rows for cell in row)])
        lines.append(" " * 14 + "".join(f"{task:>{width}}" for task in range(count)))
        for task, row in enumerate(rows):
            lines.append(f"after task {task:<3}" + "".join(f"{cell:>{width}}" for cell in row))
        values = module.run_metrics.of(matrices, readout)
        for asked in (None, *module.asked_metrics):
            shown = [metric for metric in _shown(module) if metric.on_request == asked]
            lines.append("   ".join(f"{_label(m, module)} {m.format(values.get(m.key))}" for m in shown))
    lines += per_class.summary(module.history)
    if not module.finished:
        lines.append(f"Unfinished: {len(module.history.matrix)} of {count} tasks are done.")
    return "\n".join([*lines, *(f"Note: {note}" for note in _notes(module))])


def format_metrics(module: ContinualModule, values: dict[str, float]) -> str:
    """A row for each metric and task, and a column for each readout."""
    rows = [(m.key, _label(m, module), m) for m in _shown(module) if m.of_last_row]
    rows += [(f"{module.measure}/task_{task}", f"task {task}", rows[0][2]) for task in range(module.cursor.task)]
    indent = max(16, *(len(label) for _, label, _ in rows))
    readouts = module.readout_names
    prefixes = [module.run_metrics.prefix_of(readout) for readout in readouts]
    width = max(9, *(len(readout) + 2 for readout in readouts))
    lines = [f"{_title(module)}:"]
    if len(readouts) > 1:
        lines.append(" " * indent + "".join(f"{readout:>{width}}" for readout in readouts))
    for key, label, metric in rows:
        cells = [metric.format(values.get(prefix + key)) for prefix in prefixes]
        lines.append(f"{label:<{indent}}" + "".join(f"{cell:>{width}}" for cell in cells))
    if not module.finished:
        lines.append(f"Unfinished: {module.cursor.task} of {len(module.stream.sizes)} tasks are done and measured.")
    lines += [f"Note: {warning}" for warning in module.stream.warnings()]
    if module.cursor.stage or module.cursor.epoch:
        lines.append(f"These weights are from inside task {module.cursor.task}, so the run's matrix differs.")
    return "\n".join(lines)


def _shown(module: ContinualModule) -> list[Metric]:
    return [metric for metric in module.run_metrics.stored if metric.is_shown_in(module.scenario)]


def _label(metric: Metric, module: ContinualModule) -> str:
    return metric.label if module.measure == "accuracy" else metric.key


def _title(module: ContinualModule) -> str:
    if module.measure == "accuracy":
        return f"{module.stream.facts()['evaluated_on'].capitalize()} accuracy in percent"
    split = module.stream.facts().get("evaluated_on")
    return f"Mean squared {split} error" if split else module.measure.capitalize()


def _notes(module: ContinualModule) -> list[str]:
    notes = module.notes()
    if module.finished:
        notes += module.replay.notes(module.learner.plans)
    if module.trainer.fast_dev_run:  # type: ignore[attr-defined]
        notes.append("fast_dev_run cut every stage short, so these numbers mean nothing.")
    return notes
