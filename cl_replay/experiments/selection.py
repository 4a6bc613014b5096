"""Choosing each variant's best point on the validation split."""

import math
from operator import attrgetter

from more_itertools import map_reduce

from cl_replay.errors import require
from cl_replay.experiments.estimates import ROUNDING
from cl_replay.experiments.grid import Grid, edges, label, point_name, points
from cl_replay.experiments.job import Run
from cl_replay.experiments.runs import Choice
from cl_replay.experiments.statistics import value
from cl_replay.experiments.sweep import Select, Sweep
from cl_replay.results.file import results_in
from cl_replay.results.metric_table import metric_named, metrics_of


def choose(sweep: Sweep, tuning_runs: list[Run]) -> list[Choice]:
    for run in tuning_runs:
        require(
            run.state in ("finished", "diverged"),
            f"the tuning run {run.name} did not finish, so nothing was chosen. The same command tries it again.",
        )
    by_name = map_reduce(tuning_runs, attrgetter("condition", "variant"))
    return [
        {"condition": condition, "variant": variant, "seeds": sweep.tuning_seeds}
        | _best(variant, grid, [by_name[condition, point_name(variant, x)] for x in points(grid)], sweep.select)
        for condition in sweep.conditions
        for variant, grid in sweep.grids.items()
    ]


def _best(variant: str, grid: Grid, runs: list[list[Run]], select: Select) -> Choice:
    """Chooses a variant's best point. `runs` holds the list of runs for each point.

    A point that diverged with any seed is never chosen. If several points tie, the first wins.
    """
    finished = {
        number: [results_in(run.folder) for run in own]
        for number, own in enumerate(runs)
        if all(run.state == "finished" for run in own)
    }
    require(finished, f"every point of {variant} diverged: try lower learning rates")
    first = finished[min(finished)][0]
    require(
        first.get("evaluated_on") != "test" or not select.validation,
        f"the tuning runs of {variant} were measured on test data: use `validation`, and record it as evaluated_on",
    )
    metric = metric_named(select.metric, metrics_of([first]))
    tried: list[Choice] = [{"settings": point, "label": label(point), "scores": None} for point in points(grid)]
    totals = {}  # Every point has as many seeds, so sums rank as means do.
    for number, own in finished.items():
        scores = [value(results, metric) for results in own]
        if math.isfinite(sum(scores)):
            tried[number]["scores"], totals[number] = scores, metric.sign * sum(scores)
    require(totals, f"select.metric: no point of {variant} has a finite {metric.key} with every seed")
    best = [number for number in totals if math.isclose(totals[number], max(totals.values()), rel_tol=ROUNDING)]
    is_tie = 1 < len(best) == len(totals)
    return {
        "evaluated_on": first.get("evaluated_on"),
        "metric": metric.key,
        "chosen": best[0],
        "edges": {} if is_tie else edges(grid, points(grid)[best[0]]),
        "is_tie": is_tie,
        "tried": tried,
    }
