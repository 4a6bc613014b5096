"""Plans that can be made before any sample is drawn."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import UsageError
from cl_replay.linear.problem import Problem
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.plan import Context, Plan, Strategy, make_plan
from cl_replay.replay.similarity import GroundTruth, Probe


class NoFormula(UsageError):
    """The setting is outside the exact theory. The simulator still serves it."""


class Oracle(Probe):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def gradient(self, task: int) -> Tensor:
        raise NoFormula("this plan depends on the drawn samples, unlike one by the similarity TrueGap")

    features = gradient

    def ground_truth(self) -> GroundTruth:
        return self.problem.ground_truth


def positions_at_hand(problem: Problem, buffer: Buffer, seed: int) -> Iterator[list[Tensor]]:
    """For each task: what is kept of each old task, then all of the new one."""
    memory = Memory(buffer, seed)
    for size in problem.sizes:
        yield [*memory.kept, torch.arange(size)]
        memory.add_task(torch.zeros(size, dtype=torch.long))


def sizes_at_hand(problem: Problem, buffer: Buffer, seed: int) -> Iterator[list[int]]:
    return ([len(kept) for kept in positions] for positions in positions_at_hand(problem, buffer, seed))


def plan_ahead(
    strategy: Strategy, problem: Problem, sizes: Iterable[Sequence[Any]], seed: int
) -> tuple[list[Plan], bool]:
    """Each task's plan, and whether the strategy drew any of them at random."""
    strategy.check(problem.tasks)
    plans: list[Plan] = []
    random = False
    for at_hand in sizes:
        context = Context(at_hand, Oracle(problem), seed, plans, problem.tasks)
        plans.append(make_plan(strategy, context))
        random |= context.drew_randomly
    return plans, random
