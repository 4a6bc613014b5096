"""Plots of the linear theory, each saved with the numbers behind it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cl_replay.files import csv_text, write_text
from cl_replay.linear.curves import curve
from cl_replay.linear.problem import Problem
from cl_replay.linear.thresholds import METRICS, gap_coefficient
from cl_replay.replay.buffers import Everything, TaskBalanced
from cl_replay.replay.strategies import Concurrent, Finetune, Sequential

Curves = dict[str, list[dict[str, Any]]]
AXIS_LABELS = {"gap": "task gap", "memory": "memory", "dim": "dimension", "noise": "noise deviation"}
GAPS = np.linspace(0, 2, 11).round(1).tolist()


def save_curves(curves: Curves, axis: str, title: str, path: Path, dashed: Curves | None = None) -> None:
    """Lines for theory and points for simulation. `dashed` holds the form without interference."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, metric, symbol in zip(figure.subplots(1, 2), METRICS, "FG", strict=True):
        for index, (name, rows) in enumerate(curves.items()):
            along, colour = [row[axis] for row in rows], f"C{index}"
            if any(math.isfinite(row[metric]) for row in rows):
                axes.plot(along, [row[metric] for row in rows], color=colour, label=f"{name}, theory")
            if dashed and name in dashed:
                published = [row[metric] for row in dashed[name]]
                axes.plot(along, published, "--", color=colour, label=f"{name}, no interference term")
            if f"simulated_{metric}" in rows[0]:
                means, errors = (np.array([row[f"simulated_{metric}{x}"] for row in rows]) for x in ("", "_se"))
                label = f"{name}, simulated (±2 s.e.)"
                axes.errorbar(along, means, 2 * errors, fmt="o", ms=4, color=colour, label=label)
        axes.set(xlabel=AXIS_LABELS[axis], ylabel=f"{metric} {symbol}")
        axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.suptitle(title, fontsize=10)
    named = {**curves, **{f"{name}, no interference term": rows for name, rows in (dashed or {}).items()}}
    _save(figure, [{"curve": name, **row} for name, rows in named.items() for row in rows], path)


def describe_problem(problem: Problem, memory: object, hide: str = "", gap: float | None = None) -> str:
    values = {"tasks": problem.tasks, "dim": problem.dim, "samples": problem.samples, "memory": memory}
    values |= {"noise": problem.noise, "gap": gap}
    shown = [f"{name} {value}" for name, value in values.items() if name != hide and value is not None]
    return f"{', '.join(shown)}; replayed samples are {'stored' if problem.stored else 'fresh'}"


def concurrent_and_sequential(path: Path, trials: int, seed: int) -> None:
    curves = {
        type(strategy).__name__: curve(strategy, TaskBalanced(24), Problem(), "gap", GAPS, trials, seed=seed)
        for strategy in (Concurrent(), Sequential())
    }
    save_curves(curves, "gap", describe_problem(Problem(), 24), path)


def buffers(path: Path, trials: int, seed: int) -> None:
    replays = {"reservoir": (Concurrent(), TaskBalanced(24)), "full rehearsal": (Concurrent(), Everything())}
    everything = {"no replay": (Finetune(), TaskBalanced(0)), **replays}
    curves = {name: curve(*pair, Problem(), "gap", GAPS, trials, seed=seed) for name, pair in everything.items()}
    dashed = {name: curve(*pair, Problem(), "gap", GAPS, 0, interference=False) for name, pair in replays.items()}
    save_curves(curves, "gap", describe_problem(Problem(), "24, shared evenly, for the reservoir"), path, dashed)


def coefficients(path: Path, trials: int, seed: int) -> None:
    panels: dict[str, dict[str, int]] = {
        "a": {"dim": 10_000, "tasks": 50, "samples": 70, "i": 20, "j": 30},
        "b": {"dim": 1_000_000, "tasks": 500, "samples": 700, "i": 200, "j": 300},
        "c": {"dim": 500, "tasks": 50, "samples": 70, "j": 40},
        "d": {"dim": 100_000, "tasks": 500, "samples": 700, "j": 400},
    }
    figure, rows = Figure(figsize=(10, 6.5), layout="constrained"), []
    for axes, (panel, setting) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        memories = range(setting["samples"] + 1)
        values = [gap_coefficient(memory=memory, **setting) for memory in memories]
        axes.plot(memories, values)
        axes.set(xlabel="memory", ylabel=f"weight of a gap in {'F' if 'i' in setting else 'G'}")
        axes.set_title(f"({panel}) " + ", ".join(f"{name} {value:,}" for name, value in setting.items()), size=10)
        axes.grid(alpha=0.3)
        rows += [{"panel": panel, "memory": m, "coefficient": v} for m, v in zip(memories, values, strict=True)]
    figure.suptitle("The published form, with no interference term; replayed samples are fresh", fontsize=10)
    _save(figure, rows, path)


FIGURES: dict[str, Callable[[Path, int, int], None]] = {
    "strategies": concurrent_and_sequential,
    "coefficients": coefficients,
    "buffers": buffers,
}


def _save(figure: Figure, rows: list[dict[str, Any]], path: Path) -> None:
    without_nan = [{name: "" if value != value else value for name, value in row.items()} for row in rows]
    write_text(path.with_suffix(".csv"), csv_text(without_nan))
    figure.savefig(path, dpi=110)
