"""The exact expected error after any plan. docs/linear.md states the recursion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from more_itertools import all_unique

from cl_replay.linear.planning import FractionalMemory, NoFormula, linear_learner, plan_ahead
from cl_replay.linear.problem import Problem
from cl_replay.replay.buffers import Buffer, FixedCapacity
from cl_replay.replay.plan import Plan, Strategy
from cl_replay.replay.similarity import GroundTruth
from cl_replay.results.metric_table import average_accuracy, final_backward_transfer

PARTS = ("norm", "task_gap", "interference", "noise")


@dataclass
class Errors:
    """The expected errors of a run. `matrix[t, i]` is `|w - w_i|^2` after task `t`, also for future tasks `i`."""

    matrix: np.ndarray

    @property
    def forgetting(self) -> float:
        """F, the mean rise in the old tasks' errors since each was learned. It is NaN for a single task."""
        return float(final_backward_transfer(torch.from_numpy(self.matrix)))

    @property
    def generalization(self) -> float:
        """G, the mean error over all tasks at the end."""
        return float(average_accuracy(torch.from_numpy(self.matrix)))


@dataclass
class Expectation(Errors):
    """The result of `expected_errors`: the errors, their four parts, and the plan of each task."""

    parts: dict[str, Errors]
    """The errors split into `norm`, `task_gap`, `interference` and `noise`, which add up to the whole."""
    plans: list[Plan]


def expected_errors(
    strategy: Strategy, buffer: Buffer, problem: Problem = Problem(), interference: bool = True, seed: int = 0
) -> Expectation:
    """Computes a strategy's exact expected errors on a problem, including `forgetting` and `generalization`.

    Args:
        strategy: The strategy that plans each task.
        buffer: The buffer that decides how many samples are replayed.
        problem: The tasks.
        interference: False gives the form in "Towards Understanding Memory Buffer Based Continual Learning", which
            is not exact. It lacks the interference term, and gives tasks fractional shares of the buffer.
        seed: If the strategy or the buffer is random, the result holds for the one draw that this seed gives.

    Raises:
        NoFormula: If the theory does not cover the setting.

    Example:
        ```python
        from cl_replay import Sequential
        from cl_replay.linear import expected_errors
        from cl_replay.replay import TaskBalanced

        errors = expected_errors(Sequential(), TaskBalanced(24))
        print(errors.forgetting, errors.generalization)
        ```
    """
    learner = linear_learner(strategy, buffer, problem.tasks, seed)
    buffer = learner.memory.buffer
    if not interference and isinstance(buffer, FixedCapacity):
        learner.memory = FractionalMemory(buffer, seed)
    plans = plan_ahead(learner, problem)
    with_fresh_samples = [_for_fresh_samples(plan, problem) for plan in plans] if problem.stored else plans
    parts = error_parts(with_fresh_samples, problem.ground_truth)
    if not interference:
        parts[PARTS.index("interference")] = 0
    parts[:, [not plan.trains for plan in plans]] = np.nan  # Nothing was learned, so nothing can be forgotten.
    return Expectation(parts.sum(0), dict(zip(PARTS, map(Errors, parts), strict=True)), plans)


def error_parts(plans: Sequence[Plan], truth: GroundTruth) -> np.ndarray:
    """Applies the recursion to the plans, and returns the errors with the shape (part, plan, task)."""
    errors = np.zeros((len(PARTS), len(truth.norms)))
    errors[0] = truth.norms
    after = []
    for plan in plans:
        if plan.from_scratch:
            errors[0], errors[1:] = truth.norms, 0
        for stage in plan.all_stages:
            counts, gaps = np.array([plan.sizes_in(stage)[task] for task in stage.tasks]), truth.gaps[stage.tasks]
            total = counts.sum()
            room = truth.dim - total - 1
            if room < 1e-9:
                raise NoFormula(
                    f"a stage of task {len(plan.sizes) - 1} has N = {total:g} samples, "
                    f"and the theory needs N < dim - 1 = {truth.dim - 1}"
                )
            errors *= 1 - total / truth.dim
            errors[1] += counts @ gaps / truth.dim
            errors[2] += counts @ gaps[:, stage.tasks] @ counts / 2 / (truth.dim * room)
            errors[3] += total * truth.noise**2 / room
        after.append(errors.copy())
    return np.stack(after, 1)


def _for_fresh_samples(plan: Plan, problem: Problem) -> Plan:
    """Returns a plan that has the same effect with fresh samples as this one has with stored samples."""
    new, trained = len(plan.sizes) - 1, [task for stage in plan.all_stages for task in stage.tasks]
    # A stored sample that the weights have not been fitted to is as independent of them as a fresh one.
    if all_unique(trained) and (plan.from_scratch or set(trained) <= {new}):
        return plan
    # The weights lie in the span of the stored samples, so a fit to all of them ends where one from zero would.
    is_one_stage = [len(trained)] == list(map(len, plan.stages)) == [new + 1]
    if is_one_stage and plan.sizes == problem.sizes[: new + 1]:
        return replace(plan, from_scratch=True)
    raise NoFormula("a stored buffer has a formula only for concurrent replay of everything, and for GDumb")
