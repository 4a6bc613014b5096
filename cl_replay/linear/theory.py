"""The exact expected error after any plan. docs/linear.md states the recursion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cl_replay.linear.planning import FractionalMemory, NoFormula, linear_learner, plan_ahead
from cl_replay.linear.problem import Problem
from cl_replay.replay.buffers import Buffer, FixedCapacity
from cl_replay.replay.plan import Plan, Strategy
from cl_replay.replay.similarity import GroundTruth
from cl_replay.results.metric_table import average_accuracy, final_backward_transfer

PARTS = ("norm", "task_gap", "interference", "noise")


@dataclass
class Errors:
    """`matrix[t, i]` is the expected `|w - w_i|^2` after task `t`, also for tasks yet to come."""

    matrix: np.ndarray

    @property
    def forgetting(self) -> float:
        """F, which is NaN for a single task."""
        return float(final_backward_transfer(torch.from_numpy(self.matrix)))

    @property
    def generalization(self) -> float:
        return float(average_accuracy(torch.from_numpy(self.matrix)))


@dataclass
class Expectation(Errors):
    parts: dict[str, Errors]
    """The shares of the true vectors' norms, the task gaps, interference and noise. They add up to the whole."""
    plans: list[Plan]
    depends_on_seed: bool
    """The plans or the buffer's shares were drawn at random, and the errors are those expected of this draw."""


def expected_errors(
    strategy: Strategy, buffer: Buffer, problem: Problem = Problem(), interference: bool = True, seed: int = 0
) -> Expectation:
    """Raises `NoFormula` where the theory does not hold.

    `interference=False` is not exact. It is the form published in "Towards Understanding Memory Buffer Based
    Continual Learning", which lacks that term and divides a capacity into fractions.
    """
    learner = linear_learner(strategy, buffer, problem.tasks, seed)
    buffer = learner.memory.buffer
    random_shares = buffer.random_shares
    if not interference and isinstance(buffer, FixedCapacity):
        learner.memory, random_shares = FractionalMemory(buffer, seed), False
    plans = plan_ahead(learner, problem)
    truth = problem.ground_truth
    if problem.stored and not all(_fits_nothing_twice(plan) for plan in plans):
        _require_full_rehearsal(plans, problem)
        # Each fit keeps all earlier constraints, so it ends where one fit from zero would.
        rows = [error_parts([plan], truth)[:, 0] for plan in plans]
        parts = np.stack(rows, axis=1)
    else:
        parts = error_parts(plans, truth)
    if not interference:
        parts[PARTS.index("interference")] = 0
    parts[:, [not plan.trains for plan in plans]] = np.nan  # Nothing was learned, so nothing can be forgotten.
    random = learner.drew_randomly or random_shares
    return Expectation(parts.sum(0), dict(zip(PARTS, map(Errors, parts), strict=True)), plans, random)


def error_parts(plans: Sequence[Plan], truth: GroundTruth) -> np.ndarray:
    """An array of shape (part, plan, task)."""
    errors = np.zeros((len(PARTS), len(truth.norms)))
    errors[0] = truth.norms
    after = np.empty((len(PARTS), len(plans), len(truth.norms)))
    for number, plan in enumerate(plans):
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
        after[:, number] = errors
    return after


def _fits_nothing_twice(plan: Plan) -> bool:
    """Whether no sample is fitted twice, so that stored ones are as independent of the weights as fresh ones."""
    trained = [task for stage in plan.all_stages for task in stage.tasks]
    if plan.from_scratch:
        return len(set(trained)) == len(trained)
    return trained == [len(plan.sizes) - 1]


def _require_full_rehearsal(plans: list[Plan], problem: Problem) -> None:
    for task, plan in enumerate(plans):
        if not plan.trains:
            continue
        together = [len(stage) for stage in plan.stages] == [task + 1] and not plan.memory_stages
        if not together or plan.sizes != problem.sizes[: task + 1]:
            raise NoFormula("a stored buffer has a formula only for concurrent replay of everything, and for GDumb")
