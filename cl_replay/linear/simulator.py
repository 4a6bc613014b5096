"""Many runs of continual linear regression at once, in float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.linear import solver
from cl_replay.linear.planning import NO_NETWORK, NoFormula, linear_learner, no_labels, plan_ahead
from cl_replay.linear.problem import Problem
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.learner import Learner
from cl_replay.replay.plan import Plan, Strategy
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import derive_seed

CHUNK_NUMBERS = 2**22
"""About how many numbers the trials in flight may hold: 32 MiB."""

Samples = tuple[Tensor, Tensor]


@dataclass
class Simulation:
    """Means over the trials, each with its standard error. `matrix` is as in the theory."""

    matrix: np.ndarray
    matrix_se: np.ndarray
    forgetting: float
    forgetting_se: float
    generalization: float
    generalization_se: float
    trials: int
    heavy_tailed: bool
    """A stage has within 3 of `dim` samples, where the error's mean or variance can be infinite."""


def simulate(
    strategy: Strategy, buffer: Buffer, problem: Problem = Problem(), trials: int = 1000, seed: int = 0
) -> Simulation:
    """Trials differ in their samples. A strategy's and a buffer's own draws follow `seed`, as in the theory."""
    return simulate_all(strategy, buffer, [problem], trials, seed)[0]


def simulate_all(
    strategy: Strategy, buffer: Buffer, problems: Sequence[Problem], trials: int, seed: int
) -> list[Simulation]:
    """Problems that differ only in truths or noise, and get the same plans, share their inputs and solves."""
    require(trials > 1, f"trials must be 2 or more for a standard error, not {trials}")
    groups: dict[object, tuple[list[Plan] | None, list[int]]] = {}
    for index, problem in enumerate(problems):
        try:
            plans = plan_ahead(linear_learner(strategy, buffer, problem.tasks, seed), problem)
            key = repr((problem.dim, problem.stored, [(plan.all_stages, plan.sizes) for plan in plans]))
            groups.setdefault(key, (plans, []))[1].append(index)
        except NoFormula:
            groups[index] = None, [index]
    found: dict[int, Simulation] = {}
    for fixed, members in groups.values():
        runs = _Runs(strategy, buffer, [problems[index] for index in members], fixed, seed)
        found.update(zip(members, runs.average(trials), strict=True))
    return [found[index] for index in range(len(problems))]


class _Runs:
    """Weights have the shape (trial, dim, problem). Without `plans`, each trial of one problem makes its own."""

    def __init__(
        self, strategy: Strategy, buffer: Buffer, problems: list[Problem], plans: list[Plan] | None, seed: int
    ) -> None:
        self.strategy, self.buffer, self.plans, self.seed = strategy, buffer, plans, seed
        self.problem = problems[0]
        self.truths = torch.from_numpy(np.stack([problem.full_vectors() for problem in problems], axis=2))
        self.noise = torch.tensor([problem.noise for problem in problems], dtype=torch.float64)
        self.rng = np.random.default_rng(derive_seed(seed, "simulation"))
        self.heavy_tailed = False

    def average(self, trials: int) -> list[Simulation]:
        tasks, dim, problems = self.truths.shape
        chunk = max(1, CHUNK_NUMBERS // (sum(self.problem.sizes) * (dim + problems) + tasks**2 * problems))
        done, mean, squares = 0, torch.zeros(()), torch.zeros(())
        while done < trials:
            count = min(chunk, trials - done)
            errors = self._run(count)
            metrics = torch.stack([solver.forgetting(errors), solver.generalization(errors)], 2)
            values = torch.cat([metrics, errors.flatten(2)], 2)
            # Chan's update, which stays accurate however many chunks there are.
            variance, chunk_mean = torch.var_mean(values, 0, correction=0)
            shift = chunk_mean - mean
            squares = squares + count * variance + shift**2 * done * count / (done + count)
            done += count
            mean = mean + shift * count / done
        errors_of_mean = (squares / (trials - 1)).sqrt() / math.sqrt(trials)
        found = []
        for means, standard_errors in zip(mean.numpy(), errors_of_mean.numpy(), strict=True):
            (f, g), (f_se, g_se) = means[:2].tolist(), standard_errors[:2].tolist()
            matrix, matrix_se = means[2:].reshape(tasks, tasks), standard_errors[2:].reshape(tasks, tasks)
            found.append(Simulation(matrix, matrix_se, f, f_se, g, g_se, trials, self.heavy_tailed))
        return found

    def _run(self, count: int) -> Tensor:
        """Errors of shape (trial, problem, after, task)."""
        weights = torch.zeros(count, *self.truths.shape[1:], dtype=torch.float64)
        learners = self._learners(count if self.plans is None else 1)
        memory = learners[0].memory
        originals, rows = [], []
        for task, size in enumerate(self.problem.sizes):
            if self.problem.stored:
                originals.append(self._draw(count, task, size))
                data = [*_kept_of(originals, memory), originals[task]]
            else:
                data = [self._draw(count, source, at_hand) for source, at_hand in enumerate([*memory.sizes, size])]
            if self.plans is None:
                followers = self._plan_each(learners, weights, data)
            else:
                memory.add_task(no_labels(size))
                followers = [(self.plans[task], slice(None))]
            for plan, members in followers:
                theirs = [(x[members], y[members]) for x, y in data]
                stored = [(x[members], y[members]) for x, y in originals] if plan.memory_stages else []
                weights[members] = self._train(weights[members], plan, theirs, _kept_of(stored, memory))
            rows.append(torch.stack([(weights - truth).square().sum(1) for truth in self.truths], 2))
            if self.plans is not None and not self.plans[task].trains:
                rows[-1].fill_(torch.nan)
        return torch.stack(rows, 2)

    def _learners(self, count: int) -> list[Learner]:
        """Learners that share one memory, since a buffer's draws follow the seed and not the trial."""
        learners = [linear_learner(self.strategy, self.buffer, self.problem.tasks, self.seed) for _ in range(count)]
        for learner in learners:
            learner.memory = learners[0].memory
        return learners

    def _draw(self, count: int, task: int, size: int) -> Samples:
        # NumPy draws float64 normals several times faster than torch.
        x = torch.from_numpy(self.rng.standard_normal((count, size, self.problem.dim)))
        return x, x @ self.truths[task] + torch.from_numpy(self.rng.standard_normal((count, size, 1))) * self.noise

    def _train(self, weights: Tensor, plan: Plan, data: list[Samples], kept: list[Samples]) -> Tensor:
        if plan.from_scratch:
            weights = torch.zeros_like(weights)
        used: set[int] = set()
        for stage in plan.stages:
            # With fresh memory, a task that comes twice in a plan is drawn twice.
            parts = [self._draw(len(weights), t, plan.sizes[t]) if t in used else data[t] for t in stage]
            if not self.problem.stored:
                used.update(stage)
            weights = self._fit(weights, parts)
        for stage in plan.memory_stages:
            if self.problem.stored:
                weights = self._fit(weights, [kept[task] for task in stage])
            else:
                weights = self._fit(weights, [self._draw(len(weights), t, plan.memory_sizes[t]) for t in stage])
        return weights

    def _fit(self, weights: Tensor, parts: list[Samples]) -> Tensor:
        x, y = parts[0] if len(parts) == 1 else (torch.cat(part, 1) for part in zip(*parts, strict=True))
        self.heavy_tailed |= abs(x.shape[1] - self.problem.dim) <= 3
        return weights + solver.closest_fit(x, y - x @ weights)

    def _plan_each(self, learners: list[Learner], weights: Tensor, data: list[Samples]) -> list[tuple[Plan, Any]]:
        """Each different plan, with the trials that follow it."""
        size = self.problem.sizes[len(data) - 1]
        for trial, learner in enumerate(learners):
            own = [(x[trial], y[trial, :, 0]) for x, y in data]
            learner.plan(size, solver.LinearProbe(self.problem.ground_truth, weights[trial, :, 0], own.__getitem__))
        followers: dict[str, tuple[Plan, list[int]]] = {}
        for trial, learner in enumerate(learners):
            learner.store(no_labels(size), Probe(NO_NETWORK))
            plan = learner.plans[-1]
            followers.setdefault(repr((plan.stages, plan.memory_stages)), (plan, []))[1].append(trial)
        return list(followers.values())


def _kept_of(originals: list[Samples], memory: Memory) -> list[Samples]:
    return [(x[:, kept], y[:, kept]) for (x, y), kept in zip(originals, memory.kept, strict=False)]
