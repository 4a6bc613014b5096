"""What a strategy is given, and what it returns."""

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
    """One stage of a plan, with all that an engine needs to know to train it."""

    tasks: list[int]
    """The new task comes first and then the oldest, whatever order the strategy named them in."""
    is_review: bool
    from_memory: bool
    """Whether the new task has entered the buffer, so that the stage trains only on its kept samples."""
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """The settings of a `CustomStage`, which are empty for any other stage."""


@dataclass
class Plan:
    """The stages in which a new task is trained, as returned by `Strategy.plan`.

    A stage is a list of the tasks whose data is trained together. A stage that names the new task is a learning
    stage, and any other is a review. A plan with no stages puts training off until a later task. A strategy gives
    `stages`, `reason` and `memory_stages`, and the run fills in the other fields.

    Args:
        stages: The stages, in the order in which they are trained.
        reason: Why the strategy chose this plan. It is printed and recorded in the results.
        scores: For each similarity measure that the strategy asked for, the score of each old task.
        sizes: The number of kept samples of each old task, followed by the size of the new task.
        memory_stages: Stages that follow once the new task has entered the buffer, and that train on kept samples
            alone. They are usually reviews. In a plan such as GDumb's, where no earlier stage has trained the new
            task, the first of them that names it is a learning stage.
        memory_sizes: The number of kept samples of each task during `memory_stages`.
        from_scratch: Whether training starts from the initial weights.

    Example:
        ```python
        from cl_replay import Plan

        plan = Plan([[3, 0, 2], [1]], "task 1 is reviewed on its own")
        ```
    """

    stages: list[list[int]]
    reason: str = ""
    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    memory_stages: list[list[int]] = field(default_factory=list)
    memory_sizes: list[int] = field(default_factory=list)
    from_scratch: bool = False

    @property
    def trains(self) -> bool:
        """Whether the plan has any stage."""
        return bool(self.stages or self.memory_stages)

    @property
    def all_stages(self) -> list[PlannedStage]:
        """The stages followed by the memory stages. It needs `sizes`, which the run fills in."""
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
        """Returns the plan as plain data, for results and checkpoints."""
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
        """Rebuilds a plan from the result of `as_record`."""
        fields: dict[str, Any] = dict(record, scores=_with_keys(int, record["scores"]))
        fields.pop("task", None)
        settings = iter(fields.pop("stage_settings", ()))
        plan = cls(**fields)
        plan.stages = [with_settings(stage, next(settings, {})) for stage in plan.stages]
        plan.memory_stages = [with_settings(stage, next(settings, {})) for stage in plan.memory_stages]
        return plan


def _with_keys(kind: type, scores: dict[str, dict[Any, float]]) -> dict[str, dict[Any, float]]:
    """Converts the task numbers to or from text, since the keys of a JSON object must be text."""
    return {name: {kind(task): score for task, score in by_task.items()} for name, by_task in scores.items()}


class Context:
    """What a strategy knows when it plans a task. The run builds it, so you build one only in a test.

    Args:
        sizes: The number of kept samples of each old task, followed by the size of the new task.
        probe: Measures the network for similarity scores.
        seed: The run's seed.
        plans: The plans of the earlier tasks.
        num_tasks: The number of tasks in the stream, or None if that is unknown.
        stages_done: How many stages of this task have been trained, when `Strategy.next_stage` is called.

    Attributes:
        task: The new task's number, from 0.
        old: The old tasks that have any samples in the buffer, oldest first.
        sizes: As given.
        plans: As given.
        num_tasks: As given.

    Example:
        ```python
        from cl_replay import Context, Sequential

        print(Sequential().plan(Context(sizes=[20, 20, 500])).stages)  # [[2], [0], [1]]
        ```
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
        """A generator for the strategy's random choices. Its seed depends on the run, the task and the stage."""
        return generator(self._seed, "plan", *self._position)

    def ground_truth(self) -> GroundTruth:
        """Returns the norms of the true vectors and the gaps between them. Only linear tasks have these."""
        return self._probe.ground_truth()

    def default_similarity(self) -> Similarity:
        """`TextureDistance` for a convolutional network, and `GradientCosine` for any other model."""
        return TextureDistance() if self._probe.has_textures(self.task) else GradientCosine()

    def scores(self, similarity: Similarity) -> dict[int, float]:
        """Returns a score for each task in `old`, by task number. The scores are also recorded with the plan.

        Args:
            similarity: The measure to use, such as `GradientCosine()`. A higher score means more alike.
        """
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
    """The base class of strategies, which decide which tasks are trained together, and in what order.

    Define `plan`. A strategy trains nothing itself, and keeps only its constructor's arguments on `self`.

    Example:
        ```python
        from cl_replay import Plan, Strategy


        class LastTaskOnly(Strategy):
            def plan(self, context):
                return Plan([[context.task, *context.old[-1:]]], "only the last task is replayed")
        ```
    """

    replays = True
    """Whether it ever trains on old tasks."""
    learns_in_turn = True
    """Whether each task is learned on top of the earlier ones. If not, a batch marks no samples as new."""
    from_scratch = False
    """Whether each task's training starts from the initial weights."""

    @abstractmethod
    def plan(self, context: Context) -> Plan:
        """Returns the stages in which to train a task that has just arrived.

        Args:
            context: The new task's number, the old tasks, their sizes and their similarity scores.
        """

    def next_stage(self, context: Context, plan: Plan) -> list[int] | None:
        """Returns one more stage to train, or None to let the task enter the buffer.

        It is called once all of `plan.stages` have been trained, and again after each stage that it returns.

        Args:
            context: As in `plan`. Its `scores` measures the network as it is now.
            plan: The stages trained so far in this task, and the scores measured so far.
        """
        return None

    @property
    def reacts(self) -> bool:
        """Whether the strategy defines `next_stage`."""
        return type(self).next_stage is not Strategy.next_stage

    def objectives(self) -> list[Any]:
        """Lists the objectives that its `CustomStage`s use, so that their hooks are called around every task."""
        return []

    def buffer_for(self, configured: Buffer) -> Buffer:
        """Returns the buffer that the run is to use.

        Args:
            configured: The buffer that the user chose.
        """
        return configured

    def check(self, num_tasks: int) -> None:
        """Raises `UsageError` before training if the strategy's settings do not fit the stream.

        Args:
            num_tasks: The number of tasks in the stream.
        """
        for similarity in filter(None, self.similarities()):
            similarity.check(num_tasks)

    def similarities(self) -> list[Similarity | None]:
        """Lists the measures that it uses, to be checked before training. None stands for the default."""
        return []

    def notes(self, plans: Sequence[Plan]) -> list[str]:
        """Returns warnings to record in the results of a finished run.

        Args:
            plans: The plans of all tasks.
        """
        return []


def make_plan(strategy: Strategy, context: Context) -> Plan:
    """Asks the strategy for a plan, checks it, and removes the tasks and stages that have no samples."""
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
