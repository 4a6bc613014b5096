"""Theory and simulation for one setting, as plain data."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from cl_replay.errors import require
from cl_replay.linear.curves import HEAVY_TAILS
from cl_replay.linear.planning import NoFormula
from cl_replay.linear.problem import Problem
from cl_replay.linear.simulator import simulate
from cl_replay.linear.theory import expected_errors
from cl_replay.linear.thresholds import METRICS, crossing_gap, memory_conditions
from cl_replay.linear.truths import EqualGaps
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.plan import Strategy, format_plan

PUBLISHED = "published form without the interference term (not exact)"


@dataclass
class Analysis:
    """One setting to analyse. With no `trials`, nothing is simulated."""

    buffer: Buffer
    problem: Problem
    interference: bool
    trials: int | None
    seed: int

    def report(self, strategy: Strategy, versus: Strategy | None) -> dict[str, Any]:
        """The analysis as JSON values, in which undefined and infinite ones are None."""
        report = self._one_strategy(strategy)
        if versus:
            report["versus"] = self._one_strategy(versus)
            has_formula = "parts" in report and "parts" in report["versus"]
            if has_formula and self.problem.tasks > 1 and isinstance(self.problem.truths, EqualGaps):
                crossing = partial(crossing_gap, strategy, versus, self.buffer, self.problem)
                report["crossing_gap"] = {m: crossing(m, self.interference, self.seed) for m in METRICS}
        return _as_json(report)

    def _one_strategy(self, strategy: Strategy) -> dict[str, Any]:
        problem = self.problem
        report: dict[str, Any] = {"strategy": type(strategy).__name__, **dict.fromkeys(METRICS), "notes": []}
        report["form"] = "exact" if self.interference else PUBLISHED
        report["replayed_samples"] = "stored" if problem.stored else "fresh"
        try:
            exact = expected_errors(strategy, self.buffer, problem, self.interference, self.seed)
        except NoFormula as reason:
            require(self.trials, f"{reason}. To simulate it, add --trials 1000")
            report["notes"].append(f"no formula: {reason}")
        else:
            report |= {metric: getattr(exact, metric) for metric in METRICS}
            report["parts"] = {name: {m: getattr(part, m) for m in METRICS} for name, part in exact.parts.items()}
            report |= {"matrix": exact.matrix, "plans": [plan.stages for plan in exact.plans]}
            report["memory_stages"] = [plan.memory_stages for plan in exact.plans]
            report["last_plan"] = format_plan(exact.plans[-1].as_record())
            if exact.depends_on_seed:
                report["notes"].append(f"plans or memory are random: this is the draw of seed {self.seed}")
        used = strategy.buffer_for(self.buffer)
        if used is not self.buffer:
            report["notes"].append(f"{report['strategy']} keeps {type(used).__name__}, whatever the memory")
        capacity = getattr(used, "capacity", 0)
        if capacity > problem.sizes[0] and problem.tasks > 1:
            report["notes"].append(f"the memory holds fewer than {capacity} samples until that many have been seen")
        if not self.interference and capacity and len(set(problem.sizes)) == 1:
            report["memory_conditions"] = memory_conditions(problem.tasks, problem.dim, problem.sizes[0], capacity)
        if self.trials:
            run = simulate(strategy, self.buffer, problem, self.trials, self.seed)
            report["simulation"] = asdict(run)
            if run.heavy_tailed:
                report["notes"].append(HEAVY_TAILS)
        return report


def _as_json(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
