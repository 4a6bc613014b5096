"""An oracle: the division and review order with the least generalization error."""

from collections.abc import Callable
from typing import Annotated

import numpy as np

from cl_replay.errors import require
from cl_replay.linear.theory import error_parts
from cl_replay.linear.truths import GivenTruths
from cl_replay.replay.plan import Context, Plan, Strategy
from cl_replay.replay.similarity import GroundTruth
from cl_replay.settings.type_checks import Range


class BestPlan(Strategy):
    """An oracle strategy for linear tasks, which finds the hybrid plan with the lowest expected G.

    It assumes that replayed samples are drawn afresh. A plan turns the mean error `e` over all tasks, including
    future ones, into `a * e + b` with `a > 0`. So choosing the best plan for each task in turn is also best
    overall.

    Args:
        exhaustive_up_to: With up to this many old tasks, every division is tried. With more, the search is greedy.
        truths: The true vectors to assume, which lets it plan for tasks that are not linear. By default it uses the
            tasks' own.
        noise: The standard deviation of the noise to assume with `truths`.
    """

    def __init__(
        self,
        exhaustive_up_to: Annotated[int, Range(at_least=0, at_most=20)] = 14,
        truths: GivenTruths | None = None,
        noise: float = 0.0,
    ) -> None:
        require(truths or not noise, "BestPlan's noise goes with its truths; without them it uses the tasks' own")
        self.exhaustive_up_to = exhaustive_up_to
        self.truth = GroundTruth.of(truths.array, truths.array.shape[1], noise) if truths else None

    def check(self, num_tasks: int) -> None:
        require(not self.truth or len(self.truth.norms) == num_tasks, f"BestPlan needs {num_tasks} true vectors")

    def plan(self, context: Context) -> Plan:
        truth = self.truth or context.ground_truth()
        largest = max(context.sizes)
        require(largest < truth.dim - 1, f"BestPlan needs N < dim - 1 = {truth.dim - 1}, but a task has {largest}")
        if not context.old:
            return Plan([[context.task]], "there is no memory")
        sizes = np.array(context.sizes, dtype=float)
        # A review pulls the mean error towards its task's target. The highest target is reviewed first, so that
        # the later reviews undo most of its harm.
        targets = truth.gaps[: len(sizes)].mean(1) + truth.dim * truth.noise**2 / (truth.dim - sizes - 1)
        old = sorted(context.old, key=lambda task: -round(targets[task], 12))
        error = error_parts(context.plans, truth)[:, -1].sum(0).mean()

        def outcomes(joins: np.ndarray) -> np.ndarray:
            """The mean error after each division. `joins` has a row for each, and a column for each of `old`."""
            tasks = [context.task, *old]
            counts = np.column_stack([np.ones(len(joins)), joins]) * sizes[tasks]
            total, gaps = counts.sum(1), truth.gaps[tasks]
            room = truth.dim - total - 1
            inside = ((counts @ gaps[:, tasks]) * counts).sum(1) / (2 * truth.dim) + total * truth.noise**2
            after = (1 - total / truth.dim) * error + counts @ gaps.mean(1) / truth.dim + inside / room.clip(1e-9)
            for task, joined in zip(old, joins.T, strict=True):
                after = np.where(joined, after, after + sizes[task] / truth.dim * (targets[task] - after))
            return np.where(room > 0, after, np.inf)

        exhaustive = len(old) <= self.exhaustive_up_to
        joins = (_exhaustive if exhaustive else _greedy)(outcomes, len(old))
        together = sorted(task for task, joined in zip(old, joins, strict=True) if joined)
        reviews = [[task] for task in old if task not in together]
        return Plan(
            [[context.task, *together], *reviews], f"least G by {'full' if exhaustive else 'greedy'} search"
        )


def _exhaustive(outcomes: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    divisions = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    return divisions[outcomes(divisions).argmin()]


def _greedy(outcomes: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Starts from sequential and from concurrent replay, and moves the task that helps most until none helps."""
    moves = np.eye(count + 1, count, k=-1, dtype=bool)  # The first row moves nothing.
    ends = []
    for joins in (np.zeros(count, dtype=bool), np.ones(count, dtype=bool)):
        for _ in range(4 * count):  # Bounded, since ties may differ by rounding.
            move = outcomes(joins ^ moves).argmin()
            if not move:
                break
            joins = joins ^ moves[move]
        ends.append(joins)
    return ends[outcomes(np.array(ends)).argmin()]
