"""Theory and simulation along one varying setting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cl_replay.errors import require, require_choice
from cl_replay.linear.planning import NoFormula
from cl_replay.linear.problem import Problem
from cl_replay.linear.simulator import simulate_all
from cl_replay.linear.theory import expected_errors
from cl_replay.linear.thresholds import METRICS
from cl_replay.linear.truths import EqualGaps
from cl_replay.replay.buffers import Buffer, FixedCapacity
from cl_replay.replay.plan import Strategy

AXES = ("gap", "memory", "dim", "noise")
HEAVY_TAILS = "a stage has about dim samples, where simulated means and standard errors may not settle"


def curve(
    strategy: Strategy,
    buffer: Buffer,
    problem: Problem,
    axis: str,
    values: Sequence[float],
    trials: int,
    interference: bool = True,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """A row for each value. Where there is no formula the theory is NaN, and `note` says why."""
    require_choice("sweep", axis, AXES)
    if axis in ("memory", "dim"):
        require(all(value == int(value) for value in values), f"values of {axis} must be whole numbers")
        values = [int(value) for value in values]
    settings = [_vary(buffer, problem, axis, value) for value in values]
    rows: list[dict[str, Any]] = []
    for value, setting in zip(values, settings, strict=True):
        try:
            theory = expected_errors(strategy, *setting, interference, seed)
            note = "for this seed's random plans and memory" if theory.depends_on_seed else ""
            rows.append({axis: value, **{metric: getattr(theory, metric) for metric in METRICS}, "note": note})
        except NoFormula as reason:
            rows.append({axis: value, **dict.fromkeys(METRICS, math.nan), "note": str(reason)})
    if not trials:
        return rows
    if axis == "memory":
        runs = [simulate_all(strategy, each, [problem], trials, seed)[0] for each, _ in settings]
    else:
        runs = simulate_all(strategy, buffer, [each for _, each in settings], trials, seed)
    for row, run in zip(rows, runs, strict=True):
        note = row.pop("note")
        for metric in METRICS:
            row[f"simulated_{metric}"] = getattr(run, metric)
            row[f"simulated_{metric}_se"] = getattr(run, f"{metric}_se")
        row["note"] = "; ".join(filter(None, [note, HEAVY_TAILS * run.heavy_tailed]))
    return rows


def _vary(buffer: Buffer, problem: Problem, axis: str, value: Any) -> tuple[Buffer, Problem]:
    if axis == "memory":
        require(isinstance(buffer, FixedCapacity), "a sweep over memory needs a buffer with a capacity")
        _, *others = buffer.arguments().values()
        return type(buffer)(value, *others), problem  # type: ignore[call-arg]
    if axis == "gap":
        require(isinstance(problem.truths, EqualGaps), "a sweep over the gap needs equal gaps: leave truths unset")
        return buffer, replace(problem, truths=EqualGaps(value))
    return buffer, replace(problem, **{axis: value})
