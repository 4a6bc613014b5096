"""Choosing each variant's best point on the validation split."""

import math
from typing import Any

from cl_replay.errors import require
from cl_replay.experiments.estimates import ROUNDING
from cl_replay.experiments.grid import Grid, edges, label, point_name, points
from cl_replay.experiments.job import Run
from cl_replay.experiments.statistics import value
from cl_replay.experiments.sweep import Select, Sweep
from cl_replay.results.file import results_in
from cl_replay.results.metric_table import metric_named, metrics_of

Choice = dict[str, Any]
"""What was tried and chosen for one variant in one condition, as `selection.json` holds it."""


def choose(sweep: Sweep, tuning_runs: list[Run]) -> list[Choice]:
    by_name: dict[tuple[str, str], list[Run]] = {}
    for run in tuning_runs:
        require(
            run.state in ("finished", "diverged"),
            f"the tuning run {run.name} did not finish, so nothing was chosen. The same command tries it again.",
        )
        by_name.setdefault((run.condition, run.variant), []).append(run)
    choices = []
    for condition in sweep.conditions:
        for variant, grid in sweep.grids.items():
            runs = [by_name[condition, point_name(variant, point)] for point in points(grid)]
            choice = {"condition": condition, "variant": variant, "seeds": sweep.tuning_seeds}
            choices.append(choice | _best(variant, grid, runs, sweep.select))
    return choices


def _best(variant: str, grid: Grid, runs: list[list[Run]], select: Select) -> Choice:
    """`runs` has a list for each point. One that diverged with any seed is out. Of equals the first wins."""
    finished = [run for own in runs for run in own if run.state == "finished"]
    require(finished, f"every point of {variant} diverged: try lower learning rates")
    first = results_in(finished[0].folder)
    require(
        first.get("evaluated_on") != "test" or not select.validation,
        f"the tuning runs of {variant} were measured on test data: use `validation`, and record it as evaluated_on",
    )
    metric = metric_named(select.metric, metrics_of([first]))
    scores = [
        [value(results_in(run.folder), metric) if run.state == "finished" else math.nan for run in own]
        for own in runs
    ]
    # Every point has as many seeds, so sums rank as means do. A score that is not finite has diverged too.
    totals = {number: metric.sign * sum(own) for number, own in enumerate(scores) if math.isfinite(sum(own))}
    require(totals, f"select.metric: no point of {variant} has a finite {metric.key} with every seed")
    best = [number for number in totals if math.isclose(totals[number], max(totals.values()), rel_tol=ROUNDING)]
    is_tie = 1 < len(best) == len(totals)
    tried = [
        {"settings": point, "label": label(point), "scores": scores[number] if number in totals else None}
        for number, point in enumerate(points(grid))
    ]
    # A report needs these to know the metric.
    facts = {
        key: first[key]
        for key in first
        if key in ("measure", "further_metrics", "higher_is_better", "evaluated_on")
    }
    return facts | {
        "watched": list(first.get("watched", ())),
        "metric": metric.key,
        "chosen": best[0],
        "edges": {} if is_tie else edges(grid, points(grid)[best[0]]),
        "is_tie": is_tie,
        "tried": tried,
    }
