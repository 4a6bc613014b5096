"""Many runs of continual linear regression at once, in float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from more_itertools import all_equal
from torch import Tensor, vmap

from cl_replay.common.seeding import derive_seed
from cl_replay.errors import require
from cl_replay.linear.planning import NO_NETWORK, NoFormula, linear_learner, no_labels, plan_ahead
from cl_replay.linear.problem import Problem
from cl_replay.linear.solver import LinearProbe, closest_fit
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.learner import Learner, TaskHooks
from cl_replay.replay.plan import Strategy
from cl_replay.replay.similarity import Probe
from cl_replay.results.metric_table import average_accuracy, final_backward_transfer

CHUNK_NUMBERS = 2**22
"""Trials are run in chunks, each of which holds about this many numbers, or 32 MiB."""

Samples = tuple[Tensor, Tensor]
Setting = tuple[Buffer, Problem]


@dataclass
class Simulation:
    """The means of F and G over the trials, and their standard errors."""

    forgetting: float
    generalization: float
    forgetting_se: float
    generalization_se: float
    heavy_tailed: bool
    """Whether some stage's number of samples is within 3 of `dim`. The error's mean or variance can then be
    infinite.
    """


def simulate(
    strategy: Strategy, buffer: Buffer, problem: Problem = Problem(), trials: int = 1000, seed: int = 0
) -> Simulation:
    """Trains on many random draws of a problem, and returns the mean F and G with their standard errors.

    The trials differ only in their samples. Random choices of the strategy and the buffer are the same in every
    trial, and the same as in `expected_errors`.

    Args:
        strategy: The strategy that plans each task.
        buffer: The buffer that decides how many samples are replayed.
        problem: The tasks.
        trials: The number of runs to simulate, at least 2.
        seed: Seeds the samples, the strategy and the buffer.

    Example:
        ```python
        from cl_replay import Sequential
        from cl_replay.linear import simulate
        from cl_replay.replay import TaskBalanced

        result = simulate(Sequential(), TaskBalanced(24), trials=20)
        print(result.forgetting, result.forgetting_se)
        ```
    """
    return simulate_all(strategy, [(buffer, problem)], trials, seed)[0]


def simulate_all(strategy: Strategy, settings: Sequence[Setting], trials: int, seed: int) -> list[Simulation]:
    """Simulates several settings.

    If they differ only in their true vectors or noise, and get the same plans, they share their inputs and solves.
    """
    require(trials > 1, f"trials must be 2 or more for a standard error, not {trials}")
    layouts = [_layout(strategy, *setting, seed) for setting in settings]
    if len(settings) > 1 and not (layouts[0] and all_equal(layouts)):
        return [simulate(strategy, *setting, trials, seed) for setting in settings]
    (buffer, first), problems = settings[0], [problem for _, problem in settings]
    numbers = sum(first.sizes) * (first.dim + len(problems)) + first.tasks**2 * len(problems)
    # The trials of a chunk follow the same plans, so plans that depend on the samples need a chunk for each trial.
    chunk = max(1, CHUNK_NUMBERS // numbers) if layouts[0] else 1
    figures, heavy_tailed = [], False
    for done in range(0, trials, chunk):
        learner = linear_learner(strategy, buffer, first.tasks, seed)
        runs = _Trials(learner, problems, min(chunk, trials - done), derive_seed(seed, "simulation", done))
        figures.append(vmap(vmap(_f_and_g))(runs.train()))
        heavy_tailed |= runs.heavy_tailed
    deviations, means = torch.std_mean(torch.cat(figures), 0)
    rows = torch.cat([means, deviations / trials**0.5], 1).tolist()
    return [Simulation(*row, heavy_tailed) for row in rows]  # type: ignore[call-arg]


def _f_and_g(errors: Tensor) -> Tensor:
    return torch.stack([final_backward_transfer(errors), average_accuracy(errors)])


def _layout(strategy: Strategy, buffer: Buffer, problem: Problem, seed: int) -> tuple[Any, ...] | None:
    """Returns all that decides which inputs are fitted together, or None if that depends on the drawn samples."""
    try:
        plans = plan_ahead(linear_learner(strategy, buffer, problem.tasks, seed), problem)
    except NoFormula:
        return None
    return buffer, problem.dim, problem.stored, [(plan.all_stages, plan.sizes) for plan in plans]


class _Trials:
    """Runs that follow the same plans. Their weights have the shape (trial, dim, problem)."""

    def __init__(self, learner: Learner, problems: list[Problem], count: int, seed: int) -> None:
        self.learner, self.problem, self.seed = learner, problems[0], seed
        self.truths = torch.from_numpy(np.stack([problem.full_vectors() for problem in problems], axis=2))
        self.noise = self.truths.new_tensor([problem.noise for problem in problems])
        self.weights = self.truths.new_zeros(count, *self.truths.shape[1:])
        # How often each task's samples have been used up. Each value seeds other samples.
        self.uses = np.zeros(self.problem.tasks, dtype=int)
        self.stored = [self._draw(*each) for each in enumerate(self.problem.sizes) if self.problem.stored]
        self.heavy_tailed = False

    def train(self) -> Tensor:
        """Returns errors of the shape (trial, problem, after, task)."""
        rows = []
        for size in self.problem.sizes:
            self.uses += 1
            probe = LinearProbe(self.problem.ground_truth, self.weights[0, :, 0], self._first_trial)
            hooks = TaskHooks(
                plan=partial(self.learner.plan, size, probe),
                restart=self.weights.zero_,
                store=partial(self.learner.store, no_labels(size), Probe(NO_NETWORK)),
            )
            for _, stage in self.learner.stages(hooks):
                self._fit(stage.tasks)
            errors = torch.stack([(self.weights - truth).square().sum(1) for truth in self.truths], 2)
            rows.append(errors if self.learner.plans[-1].trains else errors.fill_(torch.nan))
        return torch.stack(rows, 2)

    def _fit(self, tasks: list[int]) -> None:
        x, y = (torch.cat(parts, 1) for parts in zip(*map(self._samples, tasks), strict=True))
        self.uses[tasks] += 1
        self.heavy_tailed |= abs(x.shape[1] - self.problem.dim) <= 3
        self.weights += closest_fit(x, y - x @ self.weights)

    def _samples(self, task: int) -> Samples:
        positions = self.learner.positions(task, self.problem.sizes[task])
        if not self.stored:
            return self._draw(task, len(positions))
        x, y = self.stored[task]
        return x[:, positions], y[:, positions]

    def _first_trial(self, task: int) -> Samples:
        x, y = self._samples(task)
        return x[0], y[0, :, 0]

    def _draw(self, task: int, size: int) -> Samples:
        # NumPy draws float64 normals several times faster than torch.
        normal = np.random.default_rng([self.seed, task, self.uses[task]]).standard_normal
        x, noise = (torch.from_numpy(normal((len(self.weights), size, width))) for width in (self.problem.dim, 1))
        return x, x @ self.truths[task] + noise * self.noise
