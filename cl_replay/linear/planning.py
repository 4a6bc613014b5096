"""Plans that can be made before any sample is drawn."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from cl_replay.errors import UsageError
from cl_replay.linear.problem import Problem
from cl_replay.linear.solver import LinearProbe
from cl_replay.replay.buffers import Buffer, FixedCapacity, Memory
from cl_replay.replay.learner import Learner
from cl_replay.replay.plan import Plan, Strategy
from cl_replay.replay.similarity import Probe

NO_NETWORK = "linear tasks have none, so use a buffer that chooses at random"


class NoFormula(UsageError):
    """Raised when the exact theory does not cover a setting. You can still `simulate` it."""


class FractionalMemory(Memory):
    """A memory that holds no samples, and whose sizes are what a reservoir keeps of each task on average."""

    def __init__(self, buffer: FixedCapacity, seed: int) -> None:
        super().__init__(buffer, seed)
        self.capacity = buffer.capacity
        self.offered: list[int] = []

    @property
    def sizes(self) -> list[Any]:
        share = min(1, self.capacity / max(1, sum(self.offered)))
        return [size * share for size in self.offered]

    def add_task(self, labels: Tensor, *_: Any, **__: Any) -> None:
        self.offered.append(len(labels))
        self.kept.append(labels[:0])


def linear_learner(strategy: Strategy, buffer: Buffer, tasks: int, seed: int) -> Learner:
    learner = Learner(strategy, buffer, seed)
    learner.require_no_network(NO_NETWORK)
    learner.expect(tasks)
    return learner


def no_labels(size: int) -> Tensor:
    """To a buffer, all samples of a regression are of one class."""
    return torch.zeros(size, dtype=torch.long)


def plan_ahead(learner: Learner, problem: Problem) -> list[Plan]:
    probe = LinearProbe(problem.ground_truth, torch.empty(0), _no_samples)
    for size in problem.sizes:
        learner.plan(size, probe)
        learner.store(no_labels(size), Probe(NO_NETWORK))
    return learner.plans


def _no_samples(task: int) -> NoReturn:
    raise NoFormula("this plan depends on the drawn samples. A plan that uses the similarity TrueGap would not")
