"""Choosing each variant's best point on the validation split."""

import math
from typing import Any

from cl_replay.errors import require
from cl_replay.experiments.estimates import ROUNDING, Estimate
from cl_replay.experiments.grid import Grid
from cl_replay.experiments.statistics import value
from cl_replay.experiments.sweep import Run, Sweep
from cl_replay.metric_table import metric_named, metrics_of
from cl_replay.results_file import RESULTS, read_results


def choose(sweep: Sweep, tuning_runs: list[Run]) -> list[dict[str, Any]]:
    """The choice for each condition and each variant with a grid, as `selection.json` holds it."""
    failed = [run for run in tuning_runs if run.state != "finished" and not run.diverged]
    require(
        not failed,
        f"{len(failed)} of {len(tuning_runs)} tuning runs did not finish, so nothing was chosen. "
        "The same command tries them again.",
    )
    by_name: dict[tuple[str, str], list[Run]] = {}
    for run in tuning_runs:
        by_name.setdefault((run.condition, run.variant), []).append(run)
    choices = []
    for condition in sweep.conditions:
        for variant, grid in sweep.grids.items():
            if grid.values:
                runs = [by_name[condition, grid.name(variant, point)] for point in grid.points()]
                choice = _best(variant, grid, runs, sweep.select.metric if sweep.select else None)
                choices.append({"condition": condition, "variant": variant, **choice})
    return choices


def _best(variant: str, grid: Grid, runs: list[list[Run]], key: str | None) -> dict[str, Any]:
    """`runs` has a list for each point. One that diverged with any seed is out. Of equals the first wins."""
    points = grid.points()
    results = {
        number: [read_results(run.folder / RESULTS) for run in own]
        for number, own in enumerate(runs)
        if not any(run.diverged for run in own)
    }
    require(results, f"every point of {variant} diverged: try lower learning rates")
    first = next(iter(results.values()))
    measure, metric = first[0]["measure"], metric_named(key, metrics_of(first))
    estimates = {number: Estimate.of([value(each, metric) for each in own]) for number, own in results.items()}
    # A score that is NaN or infinite has diverged too, if other points have a number for it.
    estimates = {number: each for number, each in estimates.items() if math.isfinite(each.mean)}
    require(estimates, f"select.metric: the runs of {variant} do not measure {metric.key}")
    top = max(metric.sign * each.mean for each in estimates.values())
    best = next(n for n, each in estimates.items() if math.isclose(metric.sign * each.mean, top, rel_tol=ROUNDING))
    tried = []
    for number, point in enumerate(points):
        scores = [value(each, metric) for each in results[number]] if number in estimates else None
        tried.append({"settings": point, "label": grid.label(point), "scores": scores})
    seeds = [run.seed for run in runs[0]]
    found = {"measure": measure, "metric": metric.key, "seeds": seeds, "chosen": best}
    found |= {
        key: first[0][key] for key in ("further_metrics", "higher_is_better", "evaluated_on") if key in first[0]
    }
    found |= {"watched": list(first[0]["watched"])} if "watched" in first[0] else {}
    is_tie = len(estimates) > 1 and not Estimate.of([each.mean for each in estimates.values()]).deviation
    return found | {"edges": {} if is_tie else grid.edges(points[best]), "is_tie": is_tie, "tried": tried}
