"""Replay inside your own training loop."""

import copy
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from more_itertools import first
from torch import Tensor, nn
from torch.utils.data import Subset

from cl_replay import migrations
from cl_replay.common.seeding import derive_seed, generator, seeded
from cl_replay.errors import UsageError, require
from cl_replay.replay.buffers import Buffer, PerClass, Slots
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import TaskHooks
from cl_replay.replay.loop.base import ReplayBase, online_steps, probe_of
from cl_replay.replay.loop.input_checks import as_classes, is_random, require_samples
from cl_replay.replay.loop.processes import of_first_process
from cl_replay.replay.loop.share import Draws
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.plan import Plan, PlannedStage, Strategy
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.replay.similarity.probe import evaluating, sized_batches
from cl_replay.settings.description import describe, differences
from cl_replay.settings.type_checks import checked

FORMAT = 4
MANY_CLASSES = 10
NO_MODEL = "pass model= and loss= to ReplayLoop"
FROZEN = (
    "the data set of task {} augments its samples itself, and the restored loop does not have it. So each stored "
    "sample is replayed with one fixed augmentation: give the sets to read_again_from, or use transform= instead"
)
REPEATED_STAGE = (
    "a state from inside a stage trains that stage again when it is loaded: call state_dict(stage_done=True) "
    "once the stage is trained, or state_dict(stage_done=False) if it is not"
)


class ReplayLoop(ReplayBase):
    """Adds replay to your own training loop.

    Give each new task's data set to `stages`, and train on every stage that it yields. The loop decides what is
    replayed and when, and it keeps copies of the samples that the buffer chooses.

    Args:
        strategy: Decides which tasks are trained together, and in what order.
        buffer: Decides which samples are stored. The default is `PerClass()`.
        model: Your model. Pass it with `loss` if the strategy or the buffer measures the model, as `Hybrid` and
            `Herding` do. Its last linear layer counts as the head. `GDumb` needs it to reset its weights.
        loss: A function that takes a batch, as your loader would give it, and returns its mean loss.
        label: A function that gives a sample's class, for a buffer that balances classes. By default the class is
            `sample[1]`.
        with_task: Whether each item is a pair `(sample, task)`, for a model with a head for each task.
        transform: An augmentation, which is applied to a sample whenever it is read.
        collate: Joins samples into a batch, for `Stage.batches`, `loss` and `record`. The default is PyTorch's.
        seed: The seed of the buffer and of the shuffles. The default is the one last given to `torch.manual_seed`.
        retrieval: With an online buffer, a `Uniform` that says how many samples each step replays. By default a
            step replays as many samples as it has new ones.
        memory_share: The share of an epoch's rows that are replayed, counted over all stages of a task. By default
            an epoch has each stored sample once.
        initial_memory: Data to replay that was never a task, or a function that makes it just before the first
            task. The buffer takes it as task 0, so in plans and stages your tasks count from 1.
        with_replayed: Whether each item is a triple `(sample, is_replayed, stored)`. `stored` is the value that
            `record` gave for the sample, or `-inf` if there is none.
        record: A function that takes a batch of samples as they enter the buffer, and returns a value to store for
            each, such as its logits. It runs without gradients, with `model` in evaluation mode. It implies
            `with_replayed`.

    Example:
        ```python
        import torch

        from cl_replay import Concurrent, ReplayLoop

        tasks = [[(torch.eye(4)[y], y) for y in classes * 20] for classes in ([0, 1], [2, 3])]
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        loop = ReplayLoop(Concurrent(), seed=0)
        for task in tasks:
            for stage in loop.stages(task):
                for x, y in stage.batches(8):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(x), y).backward()
                    optimizer.step()
        ```
    """

    @checked
    def __init__(
        self,
        strategy: Strategy,
        buffer: Buffer | None = None,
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
        with_replayed: bool = False,
        record: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__(strategy, PerClass() if buffer is None else buffer, seed, retrieval)
        self._has_default_buffer = buffer is None and isinstance(self.memory.buffer, PerClass)
        self.follows_global_seed = seed is None
        if strategy.from_scratch:
            require(model is not None, f"{type(strategy).__name__} resets the weights: pass model= to ReplayLoop")
        require(model is not None or not (loss or record), "loss= and record= need your model as model=")
        require(model is None or loss or record or strategy.from_scratch, "model= has no effect without loss=")
        if loss is None:
            self.learner.require_no_network(NO_MODEL)
        if label is not None and not self.memory.buffer.needs_labels:
            name = type(self.memory.buffer).__name__
            warnings.warn(f"label= has no effect, since {name} ignores classes: see ClassBalanced", stacklevel=2)
        self.memory_share, self.initial_memory = memory_share, initial_memory
        self.first_task = int(initial_memory is not None)
        """The number that plans and stages give to your first task."""
        self._check_replay_settings(strategy, with_task)
        self.make_probe: Callable[[Sequence[Any]], Probe] | None = None
        """Used if there is no `loss`. It takes the samples that each task may use, and returns a probe of them."""
        self.model, self.loss, self.label = model, loss, (lambda sample: sample[1]) if label is None else label
        self.with_task, self.transform, self.collate = with_task, transform, collate
        self.record, self.with_replayed = record, with_replayed or record is not None
        self.learner.agree = self._agree
        self.task = 0
        """How many tasks are finished."""
        self.is_restored = False
        self.matrices: dict[str, list[list[float | None]]] = {}
        """The rows of each `Scorecard`, held here so that they are saved with the state."""
        self.other_scores: dict[str, dict[str, Any]] = {}
        """Each scorecard's scores of the untrained model and of watched sets."""
        self.scorecards: list[str] = []
        """The names of the scorecards that were built since the last restore."""
        self._samples: list[dict[int, Any]] = []
        """For each task, the copies of its kept samples by position. A dict is replaced, and never changed."""
        self._records: list[dict[int, Tensor]] = []
        """For each task, what `record` gave for its kept samples."""
        self._random_sets: dict[int, Any] = {}
        """The data sets that augment their samples themselves, by task. After a restore, they are None."""
        self._stages_done = 0
        self._in_stage = False

    @property
    def position(self) -> list[int]:
        """The numbers of the present task and stage."""
        return [self.task, self._stages_done]

    @staticmethod
    def copy_of(sample: Any) -> Any:
        # Cloned first, since the copy of a view would hold its whole data set.
        return copy.deepcopy(apply_to_collection(sample, Tensor, lambda x: x.detach().clone(), allow_frozen=True))

    def stages(self, dataset: Any) -> Iterator[Stage]:
        """Yields the stages to train for the next task.

        The task is finished once the iterator is exhausted. If you leave the loop early, the next call starts with
        the stage that was not finished.

        Args:
            dataset: The task's training set. It must be indexable and have a length. Samples may be of any type.
        """
        require_samples(dataset, f"task {self.task}")
        if self.memory.slots is None:  # Only an online buffer remembers the numbers of its classes.
            self._class_numbers.clear()
        labels = self._labels(dataset, self._new)
        self._check_default_buffer(labels)
        if is_random(dataset):
            self._random_sets[self._new] = dataset
        if self.first_task and not self.plans:
            self._store_initial()
        is_planned = len(self.plans) > self._new
        if is_planned:
            size = self.plans[-1].sizes[-1]
            require(size == len(dataset), f"task {self.task} is unfinished, and had {size} samples")
        hooks = TaskHooks(
            plan=lambda: self.learner.plan(len(dataset), self._probe(self._sets(dataset))),
            restart=partial(restart, self.model, self._initial_weights),  # type: ignore[arg-type]
            store=lambda: self._store(dataset, labels),
        )
        for number, planned in self.learner.stages(hooks, self._stages_done if is_planned else None):
            self._stages_done, self._in_stage = number, True
            stage = self._stage(number, planned, dataset, labels)
            if len(stage):  # A small share may leave a review empty.
                yield stage
            self._stages_done, self._in_stage = number + 1, False
        self.task, self._stages_done = self.task + 1, 0

    def state_dict(self, stage_done: bool | None = None) -> dict[str, Any]:
        """Returns the buffer's samples, the plans, the position and the rows of each `Scorecard`.

        Args:
            stage_done: Needed inside the loop over `stages`. Pass True if the present stage has been trained, and
                False if a resumed run should train it.
        """
        may_repeat = self._in_stage and stage_done is None
        if may_repeat:
            warnings.warn(REPEATED_STAGE, stacklevel=2)
        return {
            "format": FORMAT,
            "method": self._method(),
            "seed": self.memory.seed,
            "memory": self.memory.state_dict(),
            "samples": list(self._samples),
            "records": list(self._records),
            "random_sets": list(self._random_sets),
            "plans": [asdict(plan) for plan in self.plans],
            "task": self.task,
            "stages_done": self._stages_done + bool(self._in_stage and stage_done),
            "may_repeat": may_repeat,
            "matrices": copy.deepcopy(self.matrices),
            "other_scores": copy.deepcopy(self.other_scores),
            "class_numbers": {} if self.memory.slots is None else dict(self._class_numbers),
            "initial_weights": dict(self._initial_weights),
        }

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Restores a saved loop, with its seed. Go on with the task whose number is then in `task`.

        Args:
            state: What `state_dict` returned.
            strict: Whether to refuse the state of a loop with another strategy, buffer, retrieval, `memory_share`
                or `with_task`.
        """
        require("format" in state and "plans" in state, "this is not the state_dict() of a ReplayLoop")
        require(state["format"] <= FORMAT, f"this state has format {state['format']}, from a later cl_replay")
        state = migrations.loop_state(state)
        has_initial = bool((state["method"] or {}).get("initial_memory"))
        require(has_initial == bool(self.first_task), "only one of this state and the loop has an initial_memory")
        if strict and state["method"]:
            for name, (old, new) in differences(state["method"], self._method()).items():
                raise UsageError(
                    f"this state's {name} is {old}, and the loop's is {new}: "
                    "build the loop as it was, or call its load_state_dict with strict=False"
                )
        if not self.follows_global_seed and self.memory.seed != state["seed"]:
            warnings.warn(f"the state's seed, {state['seed']}, replaces seed={self.memory.seed}", stacklevel=2)
        if state["may_repeat"]:
            warnings.warn(REPEATED_STAGE, stacklevel=2)
        has_records = len(state["records"]) == len(state["samples"])
        require(
            has_records or not self.record, "this state is from a loop with no record=, so it has no stored values"
        )
        self.memory.load_state_dict(state["memory"])
        self.memory.seed, self.follows_global_seed = state["seed"], False
        self._samples, self._records = list(state["samples"]), list(state["records"])
        self._random_sets = {task: self._random_sets.get(task) for task in state["random_sets"]}
        self.plans[:] = [Plan(**plan) for plan in state["plans"]]
        self.task, self._stages_done = state["task"], state["stages_done"]
        self._initial_weights, self._class_numbers = dict(state["initial_weights"]), dict(state["class_numbers"])
        self.matrices, self.scorecards = copy.deepcopy(state["matrices"] or self.matrices), []
        self.other_scores = copy.deepcopy(state["other_scores"])
        self.is_restored, self._in_stage = True, False

    def read_again_from(self, train_sets: Sequence[Any]) -> None:
        """Gives a restored loop the data sets that augment their samples themselves, to replay from.

        Args:
            train_sets: The training sets, in the order of their tasks. Those with no augmentation are ignored.
        """
        self._random_sets |= {
            task: x for task, x in enumerate(train_sets, self.first_task) if task in self._random_sets
        }

    @property
    def further_settings(self) -> dict[str, Any]:
        """The settings that are recorded only if they are used."""
        given = {"memory_share": self.memory_share, "initial_memory": bool(self.first_task)}
        return {name: value for name, value in given.items() if value}

    @property
    def _new(self) -> int:
        """The present task's number in plans and stages."""
        return self.first_task + self.task

    def _check_replay_settings(self, strategy: Strategy, with_task: bool) -> None:
        name = type(strategy).__name__
        if (share := self.memory_share) is not None:
            require(0 < share < 1, f"memory_share must lie between 0 and 1, not {share}: for none, use Finetune")
            require(
                strategy.learns_in_turn, f"{name} cannot take a memory_share, since its stages have no new rows"
            )
        if self.first_task:
            require(not with_task, "an initial_memory has no head, so it cannot go with with_task")
            if not callable(self.initial_memory):
                require_samples(self.initial_memory, "initial_memory")
        for setting in self.further_settings:
            require(self.memory.slots is None, f"{setting} needs a buffer that is not online, such as Reservoir")
            if not strategy.replays:
                warnings.warn(f"{setting} has no effect, since {name} replays nothing", stacklevel=4)

    def _check_default_buffer(self, labels: Tensor) -> None:
        """The default buffer has no capacity, so it would keep nearly all samples of a regression on counts."""
        counts = labels.bincount()
        kept, classes = int(counts.clamp_max(PerClass().samples).sum()), counts.count_nonzero()
        require(
            not self._has_default_buffer
            or classes <= MANY_CLASSES
            or 2 * kept <= len(labels)
            or len(counts.unique()) < 3,
            f"the default buffer would keep {kept:,} of this task's {len(labels):,} samples, "
            f"since it finds {classes:,} classes. "
            "If the targets are no classes, pass TaskBalanced or Reservoir, and otherwise PerClass()",
        )

    def _agree(self, decision: Any) -> Any:
        """All processes follow the first one's decision, since their scores may differ by rounding."""
        seed, decision = of_first_process((self.memory.seed, decision))
        require(seed == self.memory.seed, "the processes' loops have different seeds: pass all the same seed=")
        return decision

    def _store_initial(self) -> None:
        with seeded(self.memory.seed, "initial memory"):
            data = self.initial_memory() if callable(self.initial_memory) else self.initial_memory
        require_samples(data, "initial_memory")
        self.plans.append(Plan([], "the initial memory", sizes=[len(data)]))
        self._store(data, self._labels(data, 0))

    def _method(self) -> dict[str, Any]:
        parts = {"strategy": self.learner.strategy, "buffer": self.memory.buffer, "retrieval": self.retrieval}
        # Through JSON, which leaves only types that `torch.load` accepts.
        return json.loads(json.dumps(describe(parts | self.further_settings | {"with_task": bool(self.with_task)})))

    def _store(self, dataset: Any, labels: Tensor) -> None:
        sets = self._sets(dataset)
        self.learner.store(labels, self._probe(sets), lambda old: self._labels(sets[old], old))
        self._copy_kept(self.memory.kept, dataset)

    def _copy_kept(self, kept: list[Tensor], new: Any) -> None:
        """Drops the copies that the buffer no longer keeps, and adds those that it has taken from `new`."""
        self._samples = [
            {i: copies[i] if i in copies else self.copy_of(new[i]) for i in positions.tolist()}
            for positions, copies in zip(kept, [*self._samples, {}], strict=False)
        ]
        if self.record:
            self._records = list(map(self._recorded, count(), self._samples, [*self._records, {}]))

    @torch.no_grad()
    def _recorded(self, task: int, samples: dict[int, Any], known: dict[int, Tensor]) -> dict[int, Tensor]:
        """The recorded value of each of a task's kept samples. `record` runs only on those that are not `known`."""
        assert self.model is not None and self.record is not None
        missing = [position for position in samples if position not in known]
        stage = Stage({task: [samples[position] for position in missing]}, with_task=self.with_task)
        with evaluating(self.model):
            values = [
                row for batch, _ in sized_batches(stage, 64, self.collate) for row in self.record(batch).cpu()
            ]
        known = known | dict(zip(missing, values, strict=True))
        return {position: known[position] for position in samples}

    def _stored(self, task: int, position: int | None) -> Tensor:
        """What was recorded for a kept sample. With no position, a blank of the same shape."""
        if position is not None and self.record:
            return self._records[task][position]
        return torch.full_like(
            first(chain.from_iterable(map(dict.values, self._records)), torch.zeros(1)), -torch.inf
        )

    def _stage(self, number: int, planned: PlannedStage, dataset: Any, labels: Tensor) -> Stage:
        plan, sets = self.plans[-1], self._sets(dataset)
        # In the plan's own order, on which a seeded loader's batches depend.
        named = [*plan.stages, *plan.memory_stages][number]
        parts = {task: sets[task] for task in sorted(named, key=lambda task: task != self._new)}
        rng = generator(self.memory.seed, "shuffle", self.task, number)
        stage = Stage(parts, planned.is_review, self.with_task, self.transform, self.collate, rng, like=dataset)
        if not (planned.is_review or planned.from_memory):
            stage.new_task = self._new
        if self.with_replayed:
            stage.stored = lambda task, row: self._stored(
                task, None if task == stage.new_task else sets[task].indices[row]
            )
        new = len(parts.get(self._new, ()))
        if self.memory_share and len(stage) > new:
            seed = derive_seed(self.memory.seed, "share", self.task, number)
            stage.draws = Draws(plan, number, self.memory_share, new, len(stage) - new, seed)
        if self.memory.slots is not None and stage.new_task is not None:
            stage.online_pass = partial(self._online_pass, self.memory.slots, dataset, labels, planned.tasks, rng)
        return stage

    def _online_pass(
        self, slots: Slots, dataset: Any, labels: Tensor, tasks: list[int], rng: torch.Generator, batch_size: int
    ) -> Iterator[list[tuple[int, Any, bool, Any]]]:
        """Yields each step's rows. A first pass that was interrupted goes on with the samples not yet offered."""
        order = torch.randperm(len(dataset), generator=rng)
        rest = slots.not_offered(order)
        for positions in (rest if len(rest) else order).split(batch_size):
            new = {position: dataset[position] for position in positions.tolist()}
            for chosen in online_steps(self.learner, tasks, self.retrieval or Uniform(batch_size), positions):
                blank = self._stored(self.task, None)
                kept = [(task, self._kept_of(task)[at], True, self._stored(task, at)) for task, at in chosen]
                yield [(self.task, sample, False, blank) for sample in new.values()] + kept
            if len(rest) and self.memory.observe(positions, labels[positions]):
                self.memory.follow_slots()
                self._copy_kept([*self.memory.kept, slots.kept(self.task)], new)

    def _kept_of(self, task: int) -> Any:
        """A task's kept samples by position: their copies, or the data set itself if it augments them."""
        if self._random_sets.get(task) is not None:
            return self._random_sets[task]
        if task in self._random_sets:
            warnings.warn(FROZEN.format(task), stacklevel=2)
        return self._samples[task]

    def _sets(self, dataset: Any) -> list[Any]:
        """The samples that each task may use: its kept ones, or all of a new task that is not yet stored."""
        kept = [Subset(self._kept_of(task), list(self._samples[task])) for task in range(len(self.memory.kept))]
        return kept if len(kept) > self._new else [*kept, dataset]

    def _labels(self, samples: Any, task: int) -> Tensor:
        """The number of each sample's class. With a head for each task, no two tasks share a class."""
        if not self.memory.buffer.needs_labels:
            return torch.zeros(len(samples), dtype=torch.long)
        head = task if self.with_task else None
        classes = as_classes(((head, self.label(samples[i])) for i in range(len(samples))), "pass label=")
        numbers = self._class_numbers
        return torch.tensor([numbers.setdefault(each, len(numbers)) for each in classes], dtype=torch.long)

    def _probe(self, sets: Sequence[Any]) -> Probe:
        if self.model is None or self.loss is None:
            return self.make_probe(sets) if self.make_probe else Probe(NO_MODEL)
        stages = [Stage({task: data}, with_task=self.with_task) for task, data in enumerate(sets)]
        return probe_of(self.model, self.loss, stages, self.collate, batch_size=64)
