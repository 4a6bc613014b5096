"""Replay inside your own training loop."""

import copy
import json
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from cl_replay import migrations
from cl_replay.common.seeding import derive_seed, generator, seeded
from cl_replay.errors import UsageError, require
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import Learner, TaskHooks
from cl_replay.replay.loop.input_checks import (
    as_class,
    finding_classes,
    require_samples,
    run_seed,
    warn_if_not_classes,
)
from cl_replay.replay.loop.online_pass import check_retrieval, online_steps
from cl_replay.replay.loop.share import Draws, replayed_counts
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.plan import Plan, PlannedStage, Strategy
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.replay.similarity.probe import LastLayerProbe, sized_batches
from cl_replay.settings.description import describe, differences
from cl_replay.settings.type_checks import checked

FORMAT = 3
NO_MODEL = "pass model= and loss= to ReplayLoop"
REPEATED_STAGE = (
    "a state from inside a stage trains that stage again: save it with state_dict(stage_done=True) "
    "once the stage is trained, and with stage_done=False before"
)


class ReplayLoop:
    """Turns each new task's data set into the stages to train, and keeps copies of the buffer's samples.

    Args:
        strategy: Any strategy.
        buffer: Any buffer.
        model: With `loss`, lets a strategy or a buffer measure it. Its last linear layer counts as the head.
            A strategy that trains from scratch resets its weights.
        loss: The mean loss of a batch, as your loader would give it.
        label: A sample's class, for a buffer that balances classes. By default `sample[1]`.
        with_task: Give `(sample, task)` pairs, for a model with several heads.
        transform: Augmentation, applied whenever a sample is read. The data set's own would be frozen into
            the stored copies.
        collate: Makes batches for `loss`, if the default does not suit your samples.
        seed: For the buffer. By default the one last given to `torch.manual_seed`.
        retrieval: With an online buffer, a `Uniform`. By default a step replays as many samples as are new.
        memory_share: The share of an epoch's rows that are replayed, counted over all stages of a task. By default
            each kept sample comes once.
        initial_memory: Data that was never a task, or a function that makes it just before the first task. The
            buffer takes it as task 0, so in plans and stages your tasks count from 1.
    """

    @checked
    def __init__(
        self,
        strategy: Strategy,
        buffer: Buffer = PerClass(),
        model: nn.Module | None = None,
        loss: Callable[[Any], Tensor] | None = None,
        label: Callable[[Any], Any] | None = None,
        with_task: bool = False,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        retrieval: Retrieval | None = None,
        memory_share: float | None = None,
        initial_memory: Any = None,
    ) -> None:
        self.learner = Learner(strategy, buffer, run_seed(seed))
        self.memory, self.plans = self.learner.memory, self.learner.plans
        self.follows_global_seed = seed is None
        if strategy.from_scratch:
            require(model is not None, f"{type(strategy).__name__} resets the weights: pass model= to ReplayLoop")
        else:
            require((model is None) == (loss is None), "give ReplayLoop both model and loss, or neither")
        if loss is None:
            self.learner.require_no_network(NO_MODEL)
        check_retrieval(retrieval, self.learner)
        if label is not None and not self.memory.buffer.needs_labels:
            name = type(self.memory.buffer).__name__
            warnings.warn(f"label= has no effect, since {name} ignores classes: see ClassBalanced", stacklevel=2)
        self.retrieval, self.memory_share, self.initial_memory = retrieval, memory_share, initial_memory
        self.first_task = int(initial_memory is not None)
        """The number that plans and stages give to your first task."""
        self._check_replay_settings(with_task)
        self.make_probe: Callable[[Sequence[Any]], Probe] | None = None
        """In place of `model` and `loss`: from each task's samples at hand to what measures them."""
        self.model, self.loss, self.label = model, loss, (lambda sample: sample[1]) if label is None else label
        self.with_task, self.transform, self.collate = with_task, transform, collate
        self.task = 0
        """How many tasks are finished."""
        self.is_restored = False
        self.matrices: dict[str, list[list[float | None]]] = {}
        """The rows of each `Scorecard`, held here so that they are saved with the state."""
        self.other_scores: dict[str, dict[str, Any]] = {}
        """Likewise what each has of the untrained model and of watched sets."""
        self.scorecards: list[str] = []
        """The names of the scorecards that were built since the last restore."""
        self._samples: list[dict[int, Any]] = []
        self._class_numbers: dict[Hashable, int] = {}
        self._stages_done = 0
        self._in_stage = False
        self._initial_weights: dict[str, Tensor] = {}

    @property
    def position(self) -> list[int]:
        """The numbers of the present task and stage."""
        return [self.task, self._stages_done]

    def expect(self, num_tasks: int) -> None:
        self.learner.expect(self.first_task + num_tasks)

    @staticmethod
    def copy_of(sample: Any) -> Any:
        # Cloned first, since the copy of a view would hold its whole data set.
        return copy.deepcopy(apply_to_collection(sample, Tensor, lambda x: x.detach().clone(), allow_frozen=True))

    def stages(self, dataset: Any) -> Iterator[Stage]:
        """The task is finished when this is exhausted. After a break, the unfinished stage comes again."""
        require_samples(dataset, f"task {self.task}")
        # An online buffer remembers its classes' numbers.
        numbers = {} if self.memory.slots is None else self._class_numbers
        labels = self._labels(dataset, self._new, numbers)
        if self.first_task and not self.plans:
            self._store_initial(numbers)
        is_planned = len(self.plans) > self._new
        if is_planned:
            size = self.plans[-1].sizes[-1]
            require(size == len(dataset), f"task {self.task} is unfinished, and had {size} samples")
        hooks = TaskHooks(
            plan=lambda: self.learner.plan(len(dataset), self._probe(self._at_hand(dataset))),
            restart=partial(restart, self.model, self._initial_weights),  # type: ignore[arg-type]
            store=lambda: self._store(dataset, labels, numbers),
        )
        for number, planned in self.learner.stages(hooks, self._stages_done if is_planned else None):
            self._stages_done, self._in_stage = number, True
            stage = self._stage(number, planned, dataset, labels)
            if len(stage):  # A small share may leave a review empty.
                yield stage
            self._stages_done, self._in_stage = number + 1, False
        self.task, self._stages_done = self.task + 1, 0

    def state_dict(self, stage_done: bool | None = None) -> dict[str, Any]:
        """Inside the loop over `stages`, `stage_done` says whether a resume skips the stage or trains it."""
        may_repeat = self._in_stage and stage_done is None
        if may_repeat:
            warnings.warn(REPEATED_STAGE, stacklevel=2)
        return {
            "format": FORMAT,
            "method": self._method(),
            "seed": self.memory.seed,
            "memory": self.memory.state_dict(),
            "samples": [dict(samples) for samples in self._samples],
            "plans": [asdict(plan) for plan in self.plans],
            "task": self.task,
            "stages_done": self._stages_done + bool(self._in_stage and stage_done),
            "may_repeat": may_repeat,
            "matrices": copy.deepcopy(self.matrices),
            "other_scores": copy.deepcopy(self.other_scores),
            "class_numbers": dict(self._class_numbers),
            "initial_weights": dict(self._initial_weights),
        }

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """With `strict=False`, the state may come from a loop with another strategy or buffer."""
        require("format" in state and "plans" in state, "this is not the state_dict() of a ReplayLoop")
        require(state["format"] <= FORMAT, f"this state has format {state['format']}, from a later cl_replay")
        state = migrations.loop_state(state)
        has_initial = bool((state["method"] or {}).get("initial_memory"))
        require(has_initial == bool(self.first_task), "only one of this state and the loop has an initial_memory")
        if strict and state["method"]:
            for name, (old, new) in differences(state["method"], self._method()).items():
                remedy = "build the loop as it was, or pass strict=False"
                raise UsageError(f"this state's {name} is {old}, and the loop's is {new}: {remedy}")
        if not self.follows_global_seed and self.memory.seed != state["seed"]:
            warnings.warn(f"the state's seed, {state['seed']}, replaces seed={self.memory.seed}", stacklevel=2)
        if state["may_repeat"]:
            warnings.warn(REPEATED_STAGE, stacklevel=2)
        self.memory.load_state_dict(state["memory"])
        self.memory.seed, self.follows_global_seed = state["seed"], False
        self._samples = [dict(samples) for samples in state["samples"]]
        self.plans[:] = [Plan(**plan) for plan in state["plans"]]
        self.task, self._stages_done = state["task"], state["stages_done"]
        self._initial_weights, self._class_numbers = dict(state["initial_weights"]), dict(state["class_numbers"])
        self.matrices, self.scorecards = copy.deepcopy(state["matrices"] or self.matrices), []
        self.other_scores = copy.deepcopy(state["other_scores"])
        self.is_restored, self._in_stage = True, False

    @property
    def further_settings(self) -> dict[str, Any]:
        """Those that are set, of the ones that earlier releases lacked."""
        given = {"memory_share": self.memory_share, "initial_memory": bool(self.first_task)}
        return {name: value for name, value in given.items() if value}

    @property
    def _new(self) -> int:
        return self.first_task + self.task

    def _check_replay_settings(self, with_task: bool) -> None:
        share, name = self.memory_share, type(self.learner.strategy).__name__
        require(
            share is None or 0 < share < 1,
            f"memory_share must lie between 0 and 1, not {share}: for none, use Finetune",
        )
        require(
            share is None or self.learner.strategy.learns_in_turn,
            f"{name} has no new rows to keep a memory_share beside",
        )
        require(
            not (with_task and self.first_task), "an initial_memory has no head, so it cannot go with with_task"
        )
        for setting in self.further_settings:
            require(self.memory.slots is None, f"{setting} needs a buffer that is not online, such as Reservoir")
            if not self.learner.strategy.replays:
                warnings.warn(f"{setting} has no effect, since {name} replays nothing", stacklevel=4)
        if self.first_task and not callable(self.initial_memory):
            require_samples(self.initial_memory, "initial_memory")

    def _store_initial(self, numbers: dict[Hashable, int]) -> None:
        with seeded(self.memory.seed, "initial memory"):
            data = self.initial_memory() if callable(self.initial_memory) else self.initial_memory
        require_samples(data, "initial_memory")
        self.plans.append(Plan([], "the initial memory", sizes=[len(data)]))
        self._store(data, self._labels(data, 0, numbers), numbers)

    def _method(self) -> dict[str, Any]:
        parts = {"strategy": self.learner.strategy, "buffer": self.memory.buffer, "retrieval": self.retrieval}
        # Through JSON, which leaves only types that `torch.load` accepts.
        return json.loads(json.dumps(describe(parts | self.further_settings | {"with_task": bool(self.with_task)})))

    def _store(self, dataset: Any, labels: Tensor, numbers: dict[Hashable, int]) -> None:
        at_hand = self._at_hand(dataset)
        self.learner.store(labels, self._probe(at_hand), lambda old: self._labels(at_hand[old], old, numbers))
        *old, new = (positions.tolist() for positions in self.memory.kept)
        self._samples = [{i: self._samples[task][i] for i in kept} for task, kept in enumerate(old)]
        self._samples.append({i: self.copy_of(dataset[i]) for i in new})
        warn_if_not_classes(self.memory, labels)

    def _stage(self, number: int, planned: PlannedStage, dataset: Any, labels: Tensor) -> Stage:
        plan, at_hand = self.plans[-1], self._at_hand(dataset)
        # In the plan's own order, on which a seeded loader's batches depend.
        named = [*plan.stages, *plan.memory_stages][number]
        parts = {task: at_hand[task] for task in sorted(named, key=lambda task: task != self._new)}
        rng = generator(self.memory.seed, "shuffle", self.task, number)
        stage = Stage(parts, planned.is_review, self.with_task, self.transform, self.collate, rng, like=dataset)
        if self.memory_share:
            stage.draws = self._draws(number, planned, parts, self.memory_share)
        if self.memory.slots is not None and not (planned.is_review or planned.from_memory):
            stage.online_pass = partial(self._online_pass, dataset, labels, planned.tasks, rng)
        return stage

    def _draws(self, number: int, planned: PlannedStage, parts: dict[int, Any], share: float) -> Draws | None:
        own, total = len(parts.get(self._new, ())), sum(map(len, parts.values()))
        if own == total:
            return None
        count, seed = (
            replayed_counts(self.plans[-1], share)[number],
            derive_seed(self.memory.seed, "share", self.task, number),
        )
        if planned.from_memory:  # The new task's kept samples come as often as the old ones.
            return Draws(0, total, round(count * total / (total - own)), seed)
        return Draws(own, total - own, count, seed)

    def _online_pass(
        self, dataset: Any, labels: Tensor, tasks: list[int], rng: torch.Generator, batch_size: int
    ) -> Iterator[list[tuple[int, Any]]]:
        """A first pass that was broken off goes on with the samples that the buffer has not been offered."""
        slots, retrieval = self.memory.slots, self.retrieval or Uniform(batch_size)
        assert slots is not None
        order, is_first = torch.randperm(len(dataset), generator=rng), len(slots.offered) < len(dataset)
        if is_first:
            order = order[~torch.isin(order, torch.tensor(slots.offered, dtype=torch.long))]
        for positions in order.split(batch_size):
            new = [dataset[position] for position in positions.tolist()]
            for chosen in online_steps(self.learner, tasks, retrieval, positions):
                kept = [(task, self._samples[task][position]) for task, position in chosen]
                yield [*((self.task, sample) for sample in new), *kept]
            if is_first and (taken := self.memory.observe(positions, labels[positions])):
                self._keep_copies({int(positions[row]): self.copy_of(new[row]) for row in taken.values()})

    def _keep_copies(self, new: dict[int, Any]) -> None:
        """Adds the unfinished task's samples that an online buffer has taken, and drops those that have left it."""
        slots = self.memory.slots
        assert slots is not None
        self._samples += [{} for _ in range(len(self._samples), self.task + 1)]
        self._samples[self.task] |= new
        self._samples = [{i: own[i] for i in slots.kept(task).tolist()} for task, own in enumerate(self._samples)]
        self.memory.follow_slots()

    def _at_hand(self, dataset: Any) -> list[Any]:
        kept = [list(samples.values()) for samples in self._samples[: len(self.memory.kept)]]
        return kept if len(kept) > self._new else [*kept, dataset]

    def _labels(self, samples: Any, task: int, numbers: dict[Hashable, int]) -> Tensor:
        """Classes by their `numbers`, which grow. With a head for each task, no two tasks share a class."""
        if not self.memory.buffer.needs_labels:
            return torch.zeros(len(samples), dtype=torch.long)
        head = task if self.with_task else None
        with finding_classes("pass label="):
            classes = [(head, as_class(self.label(samples[i]))) for i in range(len(samples))]
        return torch.tensor([numbers.setdefault(each, len(numbers)) for each in classes], dtype=torch.long)

    def _probe(self, at_hand: Sequence[Any]) -> Probe:
        if self.model is None or self.loss is None:
            return self.make_probe(at_hand) if self.make_probe else Probe(NO_MODEL)

        def batches(task: int, size: int) -> Iterator[tuple[Any, int]]:
            return sized_batches(Stage({task: at_hand[task]}, False, self.with_task), size, self.collate)

        tasks = [task for task, data in enumerate(at_hand) if len(data)]
        return LastLayerProbe(self.model, batches, self.loss, tasks, batch_size=64)
