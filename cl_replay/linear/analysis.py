"""Theory beside simulation, as rows for a table, a plot or a file."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cl_replay.errors import require
from cl_replay.linear.planning import NoFormula
from cl_replay.linear.problem import Problem
from cl_replay.linear.simulator import Setting, simulate_all
from cl_replay.linear.theory import expected_errors
from cl_replay.linear.thresholds import METRICS
from cl_replay.linear.truths import EqualGaps
from cl_replay.replay.buffers import Buffer, FixedCapacity
from cl_replay.replay.plan import Strategy, format_plan

EXACT, PUBLISHED = "exact theory", "no interference term (not exact)"
Row = dict[str, Any]


def analyse(
    strategy: Strategy, settings: Sequence[Setting], trials: int, interference: bool = True, seed: int = 0
) -> list[Row]:
    """A row for each setting. An undefined figure is None, and with 0 `trials` nothing is simulated."""
    rows = [_theory(strategy, *setting, interference, seed) for setting in settings]
    if trials:
        for row, run in zip(rows, simulate_all(strategy, settings, trials, seed), strict=True):
            row["trials"] = trials
            for name in (*METRICS, *(f"{metric}_se" for metric in METRICS)):
                row[f"simulated_{name}"] = _finite(getattr(run, name))
            if run.heavy_tailed:
                row["notes"].append("a stage has about dim samples, where simulated figures may not settle")
    return rows


def curve(
    strategy: Strategy,
    setting: Setting,
    axis: str,
    values: Sequence[float],
    trials: int,
    interference: bool = True,
    seed: int = 0,
) -> list[Row]:
    """A row for each value of the gap, the memory, the dimension or the noise."""
    if axis in ("memory", "dim"):
        require(all(value == int(value) for value in values), f"values of {axis} must be whole numbers")
        values = list(map(int, values))
    rows = analyse(strategy, [_vary(*setting, axis, value) for value in values], trials, interference, seed)
    return [{axis: value} | row for value, row in zip(values, rows, strict=True)]


def _theory(strategy: Strategy, buffer: Buffer, problem: Problem, interference: bool, seed: int) -> Row:
    notes: list[str] = []
    row: Row = {
        "strategy": type(strategy).__name__,
        "form": EXACT if interference else PUBLISHED,
        **dict.fromkeys(METRICS),
        "replayed_samples": "stored" if problem.stored else "fresh",
        "seed": seed,
        "notes": notes,
    }
    try:
        expected = expected_errors(strategy, buffer, problem, interference, seed)
    except NoFormula as reason:
        notes.append(f"there is no formula: {reason}")
        return row
    for metric in METRICS:
        row[metric] = _finite(getattr(expected, metric))
        row |= {f"{metric}_{name}": _finite(getattr(part, metric)) for name, part in expected.parts.items()}
    return row | {"last_plan": format_plan(expected.plans[-1].as_record())}


def _vary(buffer: Buffer, problem: Problem, axis: str, value: Any) -> Setting:
    if axis == "memory":
        require(isinstance(buffer, FixedCapacity), "a sweep over memory needs a buffer with a capacity")
        _, *others = buffer.arguments().values()
        return type(buffer)(value, *others), problem  # type: ignore[call-arg]
    if axis == "gap":
        require(isinstance(problem.truths, EqualGaps), "a sweep over the gap needs equal gaps: leave truths unset")
        return buffer, replace(problem, truths=EqualGaps(value))
    return buffer, replace(problem, **{axis: value})


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
