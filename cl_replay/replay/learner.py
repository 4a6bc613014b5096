"""Ties a strategy to its memory and its plans.

An engine is anything that trains stages: a Lightning module, `ReplayLoop`, the Avalanche plugin or the simulator.
Every engine holds a `Learner`, so they all go through a task in the same order.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.buffers import Buffer, Memory
from cl_replay.replay.plan import Context, Plan, PlannedStage, Strategy, checked_stage, make_plan, without_empty
from cl_replay.replay.similarity import Probe
from cl_replay.settings.description import describe
from cl_replay.settings.type_checks import checked

MAX_STAGES = 1000
NEEDS_RECIPES = "{} adds stages or gives them settings, which only a Classifier or a Regressor can follow"


@dataclass
class TaskHooks:
    """The callbacks by which `Learner.stages` asks an engine for work that needs the data or the network."""

    plan: Callable[[], object]
    """Calls `Learner.plan`."""
    restart: Callable[[], object]
    """Resets the weights, for a plan that starts from scratch."""
    store: Callable[[], object]
    """Calls `Learner.store`."""
    end: Callable[[], object] = lambda: None
    react: Callable[[], object] = lambda: None
    """Calls `Learner.react`."""


class Learner:
    """Takes each task through its steps: plan it, train its stages, store it, and train its memory stages.

    Args:
        strategy: Plans the stages of each task.
        buffer: Chooses the samples to keep.
        seed: Seeds the random choices of the strategy and the buffer.
        has_recipes: Whether the engine trains by our recipes, and so can follow a `CustomStage`.

    Attributes:
        num_tasks: The number of tasks in the stream, or None if that is unknown.
        agree: Takes this process's decision, and returns the one that all processes of a distributed run follow.
    """

    @checked
    def __init__(self, strategy: Strategy, buffer: Buffer, seed: int, has_recipes: bool = False) -> None:
        self.has_recipes = has_recipes
        require(has_recipes or not strategy.reacts, NEEDS_RECIPES.format(type(strategy).__name__))
        describe([strategy, buffer])  # Refuses arguments that were assigned after construction.
        self.strategy = strategy
        self.memory = Memory(strategy.buffer_for(buffer), seed)
        self.plans: list[Plan] = []
        self.num_tasks: int | None = None
        self.agree: Callable[[Any], Any] = lambda decision: decision

    def expect(self, num_tasks: int) -> None:
        self.strategy.check(num_tasks)
        self.num_tasks = num_tasks

    def require_no_network(self, remedy: str) -> None:
        buffer = self.memory.buffer
        require(not buffer.needs_network, f"the buffer {type(buffer).__name__} measures a network: {remedy}")

    @property
    def has_stored(self) -> bool:
        """Whether the latest plan's task has entered the buffer."""
        return len(self.memory.kept) == len(self.plans)

    def stages(self, hooks: TaskHooks, done: int | None = None) -> Iterator[tuple[int, PlannedStage]]:
        """Goes through a new task, and yields the number and the description of each stage to train.

        To resume a task that has been planned already, pass the number of its finished stages as `done`. An engine
        therefore need not keep this generator, which a checkpoint could not store.
        """
        if done is None:
            hooks.plan()
        plan = self.plans[-1]
        for number in itertools.count(done or 0):
            self.memory.follow_slots()
            if number == len(plan.stages) and not self.has_stored and self.strategy.reacts:
                hooks.react()
            if number == len(plan.stages) and not self.has_stored:
                hooks.store()  # This also drops any memory stage that the buffer has left empty.
            if number >= len(plan.all_stages):
                break
            if number == 0 and plan.from_scratch:
                hooks.restart()
            stage = plan.all_stages[number]
            if any(self.count_rows(stage)):  # An online buffer may have dropped all that a review was to train on.
                yield number, stage
        hooks.end()

    def plan(self, size: int, probe: Probe) -> Plan:
        """Plans the next task, which has `size` samples. The plan of an unfinished task is replaced."""
        slots = self.memory.slots
        require(
            slots is None or not slots.offered, "the online buffer holds a part of a task that was not finished"
        )
        del self.plans[len(self.memory.kept) :]
        context = Context([*self.memory.sizes, size], probe, self.memory.seed, self.plans, self.num_tasks)
        plan = self.agree(make_plan(self.strategy, context))
        is_plain = not any(stage.settings for stage in plan.all_stages)
        require(self.has_recipes or is_plain, NEEDS_RECIPES.format(type(self.strategy).__name__))
        self.plans.append(plan)
        return plan

    def react(self, probe: Probe) -> None:
        """Asks the strategy for a further stage, and adds it and any new scores to the latest plan."""
        *earlier, plan = self.plans
        done, who = len(plan.stages), f"{type(self.strategy).__name__}.next_stage at task {len(earlier)}"
        require(done < MAX_STAGES, f"{who} has added {done} stages: it must return None in the end")
        context = Context(
            [*self.memory.sizes, plan.sizes[-1]], probe, self.memory.seed, earlier, self.num_tasks, done
        )
        stage, added = self.strategy.next_stage(context, copy.deepcopy(plan)), []
        require(isinstance(stage, list | None), f"{who} must return a list of task numbers or None, not {stage!r}")
        if stage is not None:
            added = without_empty([checked_stage(stage, self.strategy, context, who)], context.sizes)
            require(added, f"{who}: the stage {stage} has no samples. Return None to end the task")
        added, scores = self.agree((added, context.recorded_scores()))
        plan.stages += added
        plan.scores |= {f"{name} after stage {done}": by_task for name, by_task in scores.items()}

    def store(self, labels: Tensor, probe: Probe, old_labels: Callable[[int], Tensor] | None = None) -> None:
        """Let the task enter the buffer, unless a learner that shares this memory has done so."""
        if not self.has_stored:
            self.memory.add_task(labels, probe, old_labels)
            self.memory.kept = self.agree(self.memory.kept)
        plan = self.plans[-1]
        if plan.memory_stages:
            plan.memory_sizes = self.memory.sizes
            plan.memory_stages = without_empty(plan.memory_stages, plan.memory_sizes)
            require(
                any(not stage.is_review for stage in plan.all_stages),
                f"{type(self.strategy).__name__} learns a task from its kept samples, and the buffer keeps "
                f"none of task {len(self.plans) - 1}: make it larger",
            )

    def learned_tasks(self, count: int) -> list[int]:
        """The tasks that the plans of the first `count` tasks have trained."""
        return sorted(
            {task for plan in self.plans[:count] for task in itertools.chain(*plan.stages, *plan.memory_stages)}
        )

    def positions(self, task: int, size: int) -> Tensor:
        """Returns the positions to train on: all `size` of a new task, or the kept ones of an old task."""
        return self.memory.kept[task] if task < len(self.memory.kept) else torch.arange(size)

    def count_rows(self, stage: PlannedStage) -> tuple[int, int]:
        """Returns how many of a stage's samples count as new, and how many count as replayed."""
        plan = self.plans[-1]
        sizes = [*self.memory.sizes, plan.sizes[-1]]  # An online buffer may have dropped some since the plan.
        total = sum(sizes[task] for task in stage.tasks)
        if stage.is_review or stage.from_memory or not self.strategy.learns_in_turn:
            return 0, total
        return plan.sizes[-1], total - plan.sizes[-1]
