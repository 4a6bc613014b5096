"""Plots of the linear theory, each saved with the numbers behind it."""

from operator import itemgetter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from more_itertools import map_reduce

from cl_replay.common.files import atomic_file, csv_text, write_text
from cl_replay.linear.analysis import EXACT, Row, curve
from cl_replay.linear.problem import Problem
from cl_replay.linear.thresholds import METRICS, gap_coefficient
from cl_replay.linear.truths import EqualGaps
from cl_replay.replay.buffers import Buffer, Everything, TaskBalanced
from cl_replay.replay.strategies import Concurrent, Finetune, Sequential

AXIS_LABELS = {"gap": "task gap", "memory": "memory", "dim": "dimension", "noise": "noise deviation"}
GAPS = [number / 5 for number in range(11)]
RESERVOIR = TaskBalanced(24), Problem()
"""The setting of the standard figures."""


def describe_setting(buffer: Buffer, problem: Problem, axis: str | None = None) -> str:
    """Describes the problem and the buffer for a title, leaving out the quantity on the plot's `axis`."""
    values: Row = {name: getattr(problem, name) for name in ("tasks", "dim", "samples", "noise")}
    values["memory"] = f"{type(buffer).__name__}({', '.join(map(str, buffer.arguments().values()))})"
    truths = problem.truths
    values |= {"gap": truths.gap} if isinstance(truths, EqualGaps) else {"truths": type(truths).__name__}
    shown = ", ".join(f"{name} {value}" for name, value in values.items() if name != axis)
    return f"{shown}; replayed samples are {'stored' if problem.stored else 'fresh'}"


def save_curves(curves: dict[str, list[Row]], axis: str, title: str, path: Path) -> None:
    """Draws a line for the exact theory, a dashed one for the published form, and points for the simulation."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, metric, symbol in zip(figure.subplots(1, 2), METRICS, "FG", strict=True):
        for number, (name, rows) in enumerate(curves.items()):
            for form, points in map_reduce(rows, itemgetter("form")).items():
                keys = axis, metric, f"simulated_{metric}", f"simulated_{metric}_se"
                xs, theory, means, errors = np.array(
                    [[row.get(key) for row in points] for key in keys], dtype=float
                )
                if np.isfinite(theory).any():
                    axes.plot(
                        xs, theory, "-" if form == EXACT else "--", color=f"C{number}", label=f"{name}, {form}"
                    )
                if np.isfinite(means).any():
                    axes.errorbar(
                        xs, means, 2 * errors, fmt=f"oC{number}", ms=4, label=f"{name}, simulated (±2 s.e.)"
                    )
        axes.set(xlabel=AXIS_LABELS[axis], ylabel=f"{metric} {symbol}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    rows = [
        {"curve": name} | row | {"notes": "; ".join(row["notes"])}
        for name, points in curves.items()
        for row in points
    ]
    _save(figure, title, rows, path)


def strategies(path: Path, trials: int, seed: int) -> None:
    curves = {
        type(each).__name__: curve(each, RESERVOIR, "gap", GAPS, trials, seed=seed)
        for each in (Concurrent(), Sequential())
    }
    save_curves(curves, "gap", describe_setting(*RESERVOIR, "gap"), path)


def buffers(path: Path, trials: int, seed: int) -> None:
    curves = {"no replay": curve(Finetune(), RESERVOIR, "gap", GAPS, trials, seed=seed)}
    for name, setting in {"reservoir": RESERVOIR, "full rehearsal": (Everything(), Problem())}.items():
        curves[name] = curve(Concurrent(), setting, "gap", GAPS, trials, seed=seed)
        curves[name] += curve(Concurrent(), setting, "gap", GAPS, trials=0, interference=False)
    save_curves(curves, "gap", f"{describe_setting(*RESERVOIR, 'gap')}; the memory is the reservoir's", path)


def coefficients(path: Path, trials: int, seed: int) -> None:
    panels = {
        "a": {"dim": 10_000, "tasks": 50, "samples": 70, "i": 20, "j": 30},
        "b": {"dim": 1_000_000, "tasks": 500, "samples": 700, "i": 200, "j": 300},
        "c": {"dim": 500, "tasks": 50, "samples": 70, "j": 40},
        "d": {"dim": 100_000, "tasks": 500, "samples": 700, "j": 400},
    }
    figure, rows = Figure(figsize=(10, 6.5), layout="constrained"), []
    for axes, (panel, setting) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        values = [gap_coefficient(memory=memory, **setting) for memory in range(setting["samples"] + 1)]
        axes.plot(values)
        axes.set(xlabel="memory", ylabel=f"weight of a gap in {'F' if 'i' in setting else 'G'}")
        axes.set_title(f"({panel}) " + ", ".join(f"{name} {value:,}" for name, value in setting.items()), size=10)
        axes.grid(alpha=0.3)
        rows += [{"panel": panel, "memory": memory, "coefficient": value} for memory, value in enumerate(values)]
    _save(figure, "The published form, with no interference term; replayed samples are fresh", rows, path)


FIGURES = {"strategies": strategies, "coefficients": coefficients, "buffers": buffers}


def _save(figure: Figure, title: str, rows: list[Row], path: Path) -> None:
    write_text(path.with_suffix(".csv"), csv_text(rows))
    figure.suptitle(title, fontsize=10)
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=110)
