"""A run's results, as `results.json` holds them and as they are printed."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

from cl_replay.replay.strategies import Hybrid
from cl_replay.training.continual import ContinualModule

FORMAT = 1
LABELS = {"acc": "ACC", "bwt": "BWT", "bwt_final": "final BWT", "fwt": "FWT"}


def collect_results(module: ContinualModule) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "complete": module.finished,
        "measure": module.measure,
        "seed": module.seed,
        **module.metrics(),
        **vars(module.history),
        **module.stream.facts(),
        "memory": module.memory.sizes,
        "notes": _notes(module),
        "data_fingerprint": module.stream.fingerprint,
        "settings": module.settings(),
        "versions": _versions(),
    }


def format_results(module: ContinualModule) -> str:
    rows, count = module.history.matrix, len(module.stream.sizes)
    lines = [f"{_title(module)} on each task:", " " * 14 + "".join(f"{task:>9}" for task in range(count))]
    for task, row in enumerate(rows):
        lines.append(f"after task {task:<3}" + "".join(f"{_number(module, value):>9}" for value in row))
    lines.append(
        "   ".join(f"{LABELS.get(name, name)} {_number(module, x)}" for name, x in module.metrics().items())
    )
    if not module.finished:
        lines.append(f"Unfinished: {len(rows)} of {count} tasks are done.")
    return "\n".join([*lines, *(f"Note: {note}" for note in _notes(module))])


def format_metrics(module: ContinualModule, values: dict[str, float]) -> str:
    names = (LABELS.get(name, name.rpartition("/")[2].replace("_", " ")) for name in values)
    lines = (f"{name:<16}{_number(module, x):>9}" for name, x in zip(names, values.values(), strict=True))
    return "\n".join([f"{_title(module)}:", *lines])


def _title(module: ContinualModule) -> str:
    if module.measure == "accuracy":
        return f"{module.stream.facts()['evaluated_on'].capitalize()} accuracy in percent"
    return module.measure.capitalize()


def _number(module: ContinualModule, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{100 * value:.2f}" if module.measure == "accuracy" else f"{value:.4f}"


def _notes(module: ContinualModule) -> list[str]:
    notes = module.notes()
    reviewed = any(plan["task"] not in stage for plan in module.history.plans for stage in plan["stages"])
    if module.finished and isinstance(module.replay, Hybrid) and not reviewed:
        notes.append("Hybrid never reviewed a task, so this run is the same as concurrent replay.")
    if module.trainer.fast_dev_run:  # type: ignore[attr-defined]
        notes.append("fast_dev_run cut every stage short, so these numbers mean nothing.")
    return notes


@cache
def _versions() -> dict[str, str]:
    packages = ("cl-replay", "torch", "torchvision", "lightning", "avalanche-lib", "imagecorruptions-imaug")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}
