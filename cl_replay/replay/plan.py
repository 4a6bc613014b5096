"""The contract between a strategy and the engines that carry it out."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from cl_replay.common.seeding import generator
from cl_replay.errors import DivergedError, UsageError, require
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.custom_stage import settings_of, with_settings
from cl_replay.replay.similarity import GradientCosine, GroundTruth, Probe, Similarity, TextureDistance
from cl_replay.settings.description import Configurable, describe, distinct_names


@dataclass(frozen=True)
class PlannedStage:
    tasks: list[int]
    """The new task first, then by age, so the order in which a plan names them does not matter."""
    is_review: bool
    from_memory: bool
    """Whether the new task has entered the buffer, so that only its kept samples are at hand."""
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """Those of a `CustomStage`."""


@dataclass
class Plan:
    """Stages in order, each a list of the tasks whose data is trained together.

    A stage that names the new task is a learning stage. Any other is a review. A plan with no stages
    puts training off until a later task.
    """

    stages: list[list[int]]
    reason: str = ""
    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    """Filled in by the engine: for each measure that the strategy asked for, each old task's score."""
    sizes: list[int] = field(default_factory=list)
    """Filled in by the engine: the samples that were at hand for each task."""
    memory_stages: list[list[int]] = field(default_factory=list)
    """Stages that follow once the new task has entered the buffer. They train on kept samples alone.

    They are reviews, except for the first to train the new task if none of `stages` does.
    """
    memory_sizes: list[int] = field(default_factory=list)
    """Filled in by the engine: the samples that were at hand in `memory_stages`."""
    from_scratch: bool = False
    """Filled in by the engine: whether training starts from the initial weights."""

    @property
    def trains(self) -> bool:
        return bool(self.stages or self.memory_stages)

    @property
    def all_stages(self) -> list[PlannedStage]:
        """The stages and then the memory stages, of a plan that an engine has filled in."""
        new, learned, stages = len(self.sizes) - 1, False, []
        for number, tasks in enumerate([*self.stages, *self.memory_stages]):
            from_memory = number >= len(self.stages)
            is_review = new not in tasks or (from_memory and learned)
            ordered = sorted(tasks, key=lambda task: (task != new, task))
            stages.append(PlannedStage(ordered, is_review, from_memory, settings_of(tasks)))
            learned = learned or new in tasks
        return stages

    def sizes_in(self, stage: PlannedStage) -> list[int]:
        return self.memory_sizes if stage.from_memory else self.sizes

    def as_record(self) -> dict[str, Any]:
        """Plain data, as results and checkpoints hold it."""
        record = {
            "task": len(self.sizes) - 1,
            "stages": list(map(list, self.stages)),
            "reason": self.reason,
            "scores": _with_keys(str, self.scores),
            "sizes": self.sizes,
        }
        if self.memory_stages:
            record |= {"memory_stages": list(map(list, self.memory_stages)), "memory_sizes": self.memory_sizes}
        if self.from_scratch:
            record["from_scratch"] = True
        if any(settings := [stage.settings for stage in self.all_stages]):
            record["stage_settings"] = settings
        return record

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Plan":
        fields = dict(record, scores=_with_keys(int, record["scores"]))
        fields.pop("task", None)
        settings = iter(fields.pop("stage_settings", ()))
        plan = cls(**fields)
        plan.stages = [with_settings(stage, next(settings, {})) for stage in plan.stages]
        plan.memory_stages = [with_settings(stage, next(settings, {})) for stage in plan.memory_stages]
        return plan


def _with_keys(kind: type, scores: dict[str, dict[Any, float]]) -> dict[str, dict[Any, float]]:
    """JSON has only text for keys."""
    return {name: {kind(task): score for task, score in by_task.items()} for name, by_task in scores.items()}


class Context:
    """All that a strategy may know when a task arrives.

    Attributes:
        task: The new task's number, from 0.
        sizes: The samples at hand for each task: the old tasks' memory, then the new task's data.
        old: The old tasks that have any memory, oldest first.
        plans: The plans of the earlier tasks.
        num_tasks: The length of the stream, or None where that is not known.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        probe: Probe = Probe(),
        seed: int = 0,
        plans: Sequence[Plan] = (),
        num_tasks: int | None = None,
        stages_done: int = 0,
    ) -> None:
        self._position = [len(sizes) - 1, stages_done] if stages_done else [len(sizes) - 1]
        self.plans = tuple(plans)
        self.num_tasks = num_tasks
        self.sizes = tuple(sizes)
        self.task = len(sizes) - 1
        self.old = [task for task in range(self.task) if sizes[task]]
        self._probe = probe
        self._seed = seed
        self._measured: list[tuple[Similarity, dict[int, float]]] = []

    @cached_property
    def generator(self) -> torch.Generator:
        """The generator for a strategy's own draws, seeded by the run, the task and the stages done."""
        return generator(self._seed, "plan", *self._position)

    def ground_truth(self) -> GroundTruth:
        """The true vectors' norms and gaps, for an oracle. Only linear tasks have them."""
        return self._probe.ground_truth()

    def default_similarity(self) -> Similarity:
        """`TextureDistance` for a convolutional network, and `GradientCosine` for any other model."""
        return TextureDistance() if self._probe.has_textures(self.task) else GradientCosine()

    def scores(self, similarity: Similarity) -> dict[int, float]:
        """How alike each task in `old` is to the new one. Scores are recorded with the plan."""
        require(
            not isinstance(similarity, type), "context.scores takes an object, such as Confidence(), not a class"
        )
        if not self.old:
            return {}
        scores = list(map(float, similarity.scores(self._probe, self.task, self.old)))
        if not all(map(math.isfinite, scores)):
            raise DivergedError(
                f"{type(similarity).__name__} gave the scores {scores} at task {self.task}: "
                "training may have diverged"
            )
        by_task = dict(zip(self.old, scores, strict=True))
        if not any(old == by_task and describe(other) == describe(similarity) for other, old in self._measured):
            self._measured.append((similarity, by_task))
        return dict(by_task)

    def recorded_scores(self) -> dict[str, dict[int, float]]:
        names = distinct_names([similarity for similarity, _ in self._measured])
        return {name: scores for name, (_, scores) in zip(names, self._measured, strict=True)}


class Strategy(Configurable, ABC):
    """Decides what is trained together, and in what order. It trains nothing and keeps no state."""

    replays = True
    """Whether it ever trains on old tasks."""
    learns_in_turn = True
    """Whether each task is learned on top of the earlier ones. If not, no task's samples count as the new ones."""
    from_scratch = False
    """Whether each task's training starts from the initial weights."""

    @abstractmethod
    def plan(self, context: Context) -> Plan: ...

    def next_stage(self, context: Context, plan: Plan) -> list[int] | None:
        """One more stage once all of `plan.stages` are trained, or None. `context` measures the present weights.

        It is asked again after each stage that it adds. The task then enters the buffer.
        """
        return None

    @property
    def reacts(self) -> bool:
        return type(self).next_stage is not Strategy.next_stage

    def objectives(self) -> list[Any]:
        """Those that its `CustomStage`s may name, so that their hooks are called around every task."""
        return []

    def buffer_for(self, configured: Buffer) -> Buffer:
        """The buffer that a run really uses."""
        return configured

    def check(self, num_tasks: int) -> None:
        """Refuse, before training, settings that do not fit the stream."""
        for similarity in filter(None, self.similarities()):
            similarity.check(num_tasks)

    def similarities(self) -> list[Similarity | None]:
        """The measures that it may use, so that they are checked before training. None is the default one."""
        return []

    def notes(self, plans: Sequence[Plan]) -> list[str]:
        """What a reader of a finished run's results should be told."""
        return []


def make_plan(strategy: Strategy, context: Context) -> Plan:
    """The strategy's plan, checked, with its scores, and without the tasks and stages that have no data."""
    plan = strategy.plan(context)
    who = f"{type(strategy).__name__}.plan at task {context.task}"
    try:
        every = [checked_stage(stage, strategy, context, who) for stage in [*plan.stages, *plan.memory_stages]]
    except (AttributeError, TypeError) as error:
        raise UsageError(f"{who} must return a Plan of lists of task numbers, not {plan!r}") from error
    waits = not every and context.task + 1 < (context.num_tasks or 0)
    require(waits or any(context.task in stage for stage in every), f"{who}: no stage trains the new task")
    return Plan(
        without_empty(every[: len(plan.stages)], context.sizes),
        plan.reason,
        context.recorded_scores(),
        list(context.sizes),
        without_empty(every[len(plan.stages) :], context.sizes),
        from_scratch=strategy.from_scratch,
    )


def checked_stage(stage: list[int], strategy: Strategy, context: Context, who: str) -> list[int]:
    tasks, settings = list(map(operator.index, stage)), settings_of(stage)
    is_valid = len(tasks) == len({task for task in tasks if 0 <= task <= context.task})
    require(is_valid, f"{who}: stage {tasks} may name only tasks 0 to {context.task}, each once")
    is_known = settings.get("objective") in [None, *describe(strategy.objectives())]
    require(is_known, f"{who}: a stage's objective must be one of those that objectives() returns")
    return with_settings(tasks, settings)


def without_empty(stages: list[list[int]], sizes: Sequence[int]) -> list[list[int]]:
    stages = [with_settings([task for task in stage if sizes[task]], settings_of(stage)) for stage in stages]
    return [stage for stage in stages if stage]


def format_scores(record: dict[str, Any]) -> list[str]:
    """A line for each measure of a plan, such as `TrueGap: task 0 -0.250`."""
    return [
        f"{measure}: " + ", ".join(f"task {old} {score:+.3f}" for old, score in scores.items())
        for measure, scores in record["scores"].items()
    ]


def format_plan(record: dict[str, Any]) -> str:
    """A plan's record as text, such as `[new + 0] [kept of new + 0]`."""
    words = ["restart"] if record.get("from_scratch") else []
    for key, new in (("stages", "new"), ("memory_stages", "kept of new")):
        for stage in record.get(key, []):
            names = [new if task == record["task"] else str(task) for task in stage]
            words.append(f"[{' + '.join(names)}]")
    return " ".join(words) or "no training"
