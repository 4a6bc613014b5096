"""Where one way to replay starts to beat another."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy.optimize import brentq

from cl_replay.errors import require, require_choice
from cl_replay.linear.problem import Problem
from cl_replay.linear.theory import expected_errors
from cl_replay.linear.truths import EqualGaps, largest_gap
from cl_replay.replay.buffers import Buffer, TaskBalanced
from cl_replay.replay.plan import Strategy
from cl_replay.replay.strategies import Concurrent, Sequential

MetricName = Literal["forgetting", "generalization"]
METRICS: tuple[MetricName, ...] = ("forgetting", "generalization")


def crossing_gap(
    first: Strategy,
    second: Strategy,
    buffer: Buffer,
    problem: Problem = Problem(),
    metric: MetricName = "generalization",
    interference: bool = True,
    seed: int = 0,
) -> float | None:
    """Returns the smallest gap at which two strategies change places, or None if they never do.

    Args:
        first: One strategy.
        second: The strategy to compare it with.
        buffer: The buffer that both use.
        problem: The tasks. Its `truths` are replaced by unit vectors with equal gaps.
        metric: Whether to compare `forgetting` or `generalization`.
        interference: As in `expected_errors`.
        seed: As in `expected_errors`.
    """
    require_choice("metric", metric, METRICS)
    require(problem.tasks > 1, "a crossing needs two tasks or more")

    def difference(gap: float) -> float:
        at_gap = replace(problem, truths=EqualGaps(gap))
        one, other = (expected_errors(each, buffer, at_gap, interference, seed) for each in (first, second))
        return getattr(one, metric) - getattr(other, metric)

    # The difference is linear in the gap unless a plan depends on it, so a coarse scan brackets the crossing.
    gaps = np.linspace(0, largest_gap(problem.tasks), 17)
    signs = ((gap, value > 0) for gap in gaps if abs(value := difference(gap)) > 1e-14)
    for (low, before), (high, after) in pairwise(signs):
        if before != after:
            return brentq(difference, low, high, xtol=1e-12)
    return None


@dataclass
class Threshold:
    """The two factors of the condition under which sequential replay beats concurrent replay on two tasks.

    Sequential replay wins exactly if `gap * task_gap + noise * noise_variance` exceeds the squared norms. These are
    `|w_0|^2` for forgetting, and `|w_0|^2 + |w_1|^2` for generalization.
    """

    gap: float
    noise: float


def two_task_thresholds(dim: int, samples: int, memory: int) -> dict[str, Threshold]:
    """Returns a `Threshold` for `forgetting` and one for `generalization`.

    They are the factors in Theorem 2 of "Replay Concurrently or Sequentially?".

    Args:
        dim: The number of weights.
        samples: The number of samples in each of the two tasks.
        memory: The number of replayed samples of the first task.
    """
    require(0 < memory <= samples, f"the two-task thresholds need a memory from 1 to {samples}, not {memory}")
    # With unit norms, gap and noise, each part of the error is its own coefficient.
    unit = Problem(2, dim, samples, noise=1.0, truths=EqualGaps(1.0))
    one, other = (expected_errors(each, TaskBalanced(memory), unit) for each in (Concurrent(), Sequential()))
    thresholds: dict[str, Threshold] = {}
    for metric, norms in zip(METRICS, (1, 2), strict=True):
        excess = {part: getattr(one.parts[part], metric) - getattr(other.parts[part], metric) for part in one.parts}
        scale = -norms / excess["norm"]
        thresholds[metric] = Threshold(
            (excess["task_gap"] + excess["interference"]) * scale, excess["noise"] * scale
        )
    return thresholds


def memory_conditions(tasks: int, dim: int, samples: int, memory: int) -> dict[str, bool]:
    """Returns whether a `reservoir` and `full_rehearsal` are sure to lower forgetting among nearly identical tasks.

    The conditions are sufficient but not necessary. They are Remarks 1 and 7 of "Towards Understanding Memory
    Buffer Based Continual Learning".

    Args:
        tasks: The number of tasks.
        dim: The number of weights.
        samples: The number of samples in each task.
        memory: The capacity of the reservoir.
    """
    return {
        "reservoir": memory > 0 and (memory + samples) * (tasks - 1) < dim,
        "full_rehearsal": samples * tasks**2 < dim,
    }


def gap_coefficient(tasks: int, dim: int, samples: int, memory: int, j: int, i: int | None = None) -> float:
    """Returns a coefficient from Theorem 1 of "Towards Understanding Memory Buffer Based Continual Learning".

    With `i`, it is the weight in F of the gap between tasks `i < j`. Without `i`, it is the weight in G of task
    `j`'s gaps. Tasks are numbered from 1 here, as in the paper.
    """
    shrink = 1 - (memory + samples) / dim

    def pull(task: int, until: int) -> float:
        replays = np.arange(task + 1, until + 1)
        replayed = (shrink ** (until - replays) * memory / (replays - 1)).sum()
        return float(shrink ** (until - task) * samples + replayed) / dim

    return pull(j, tasks) if i is None else pull(j, tasks) + pull(i, tasks) - pull(i, j)
