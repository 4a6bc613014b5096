"""Continual linear regression, whose expected forgetting is known exactly. Needs no Lightning."""

from cl_replay.linear.best_plan import BestPlan
from cl_replay.linear.problem import Problem
from cl_replay.linear.simulator import simulate
from cl_replay.linear.theory import NoFormula, expected_errors
from cl_replay.linear.thresholds import crossing_gap, memory_conditions, two_task_thresholds
from cl_replay.linear.truths import Clustered, EqualGaps, GivenTruths, Orthonormal, Truths

__all__ = [
    "BestPlan",
    "Clustered",
    "EqualGaps",
    "GivenTruths",
    "NoFormula",
    "Orthonormal",
    "Problem",
    "Truths",
    "crossing_gap",
    "expected_errors",
    "memory_conditions",
    "simulate",
    "two_task_thresholds",
]
