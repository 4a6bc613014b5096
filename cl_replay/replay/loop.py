"""Replay inside your own training loop."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cl_replay.errors import UsageError, require
from cl_replay.replay.buffers import Buffer, PerClass
from cl_replay.replay.initial_weights import restart
from cl_replay.replay.learner import HoldsLearner, Learner
from cl_replay.replay.loop_stage import Stage
from cl_replay.replay.online_pass import check_retrieval, online_steps
from cl_replay.replay.plan import Plan, Strategy
from cl_replay.replay.probe import LastLayerProbe
from cl_replay.replay.retrieval import Retrieval, Uniform
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import generator, resolve_seed

FORMAT = 2
NO_MODEL = "pass model= and loss= to ReplayLoop"


class ReplayLoop(HoldsLearner):
    """Turns each new task's data set into the stages to train, and keeps copies of the buffer's samples.

    Args:
        strategy: Any strategy.
        buffer: Any buffer.
        model: With `loss`, lets a strategy or a buffer measure it. Its last linear layer counts as the head.
            A strategy that trains from scratch resets its weights.
        loss: The mean loss of a batch, as your loader would give it.
        label: A sample's class, for a buffer that balances classes.
        with_task: Give `(sample, task)` pairs, for a model with several heads.
        transform: Augmentation, applied whenever a sample is read. The data set's own would be frozen into
            the stored copies.
        collate: Makes batches for `loss`, if the default does not suit your samples.
        seed: For the buffer. By default the one last given to `torch.manual_seed`.
        retrieval: With an online buffer, a `Uniform`. By default a step replays as many samples as are new.
    """

    def __init__(
        self,
        strategy: Strategy,
        buffer: Buffer = PerClass(),
        model: nn.Module | None = None,
        loss: Callable[[Any], Tensor] | None = None,
        label: Callable[[Any], Any] = lambda sample: sample[1],
        with_task: bool = False,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        retrieval: Retrieval | None = None,
    ) -> None:
        self.learner = Learner(strategy, buffer, resolve_seed(seed))
        self.follows_global_seed = seed is None
        if strategy.from_scratch:
            require(model is not None, f"{type(strategy).__name__} resets the weights: pass model= to ReplayLoop")
        else:
            require((model is None) == (loss is None), "give ReplayLoop both model and loss, or neither")
        if loss is None:
            self.learner.require_no_network(NO_MODEL)
        check_retrieval(retrieval, self.memory.buffer)
        self.retrieval = retrieval
        self.model, self.loss, self.label = model, loss, label
        self.with_task, self.transform, self.collate = with_task, transform, collate
        self.task = 0
        """How many tasks are finished."""
        self._samples: list[dict[int, Any]] = []
        self._class_numbers: dict[Hashable, int] = {}
        self._stages_done = 0
        self._initial_weights: dict[str, Tensor] = {}

    def stages(self, dataset: Any) -> Iterator[Stage]:
        """The task is finished when this is exhausted. After a break, the unfinished stage comes again."""
        require(
            hasattr(dataset, "__getitem__") and len(dataset),
            "a task must be a data set with samples and a length, such as a loader's .dataset",
        )
        # An online buffer remembers its classes' numbers.
        numbers = {} if self.memory.slots is None else self._class_numbers
        labels = self._labels(dataset, self.task, numbers)
        if len(self.plans) == self.task:
            self.learner.plan(len(dataset), self._probe(self._at_hand(dataset)))
        plan = self.plans[self.task]
        require(plan.sizes[-1] == len(dataset), f"task {self.task} is unfinished, and had {plan.sizes[-1]} samples")
        yield from self._stages_up_to(len(plan.stages), dataset, labels)
        if not self.learner.has_stored:
            at_hand = self._at_hand(dataset)
            self.learner.store(labels, self._probe(at_hand), lambda old: self._labels(at_hand[old], old, numbers))
            self._copy_kept(dataset)
        yield from self._stages_up_to(len(plan.all_stages), dataset, labels)
        self.task += 1
        self._stages_done = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "seed": self.memory.seed,
            "memory": self.memory.state_dict(),
            "samples": [dict(samples) for samples in self._samples],
            "plans": [asdict(plan) for plan in self.plans],
            "task": self.task,
            "stages_done": self._stages_done,
            "class_numbers": dict(self._class_numbers),
            "initial_weights": dict(self._initial_weights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(state["format"] <= FORMAT, f"this state has format {state['format']}, from a later cl_replay")
        if state["format"] == 1:
            state = {**state, "task": len(state["samples"]), "initial_weights": {}, "class_numbers": {}}
        self.memory.seed, self.follows_global_seed = state["seed"], False
        self.memory.load_state_dict(state["memory"])
        self._samples = [dict(samples) for samples in state["samples"]]
        self.learner.plans = [Plan(**plan) for plan in state["plans"]]
        self.task, self._stages_done = state["task"], state["stages_done"]
        self._initial_weights, self._class_numbers = dict(state["initial_weights"]), dict(state["class_numbers"])

    def _stages_up_to(self, end: int, dataset: Any, labels: Tensor) -> Iterator[Stage]:
        plan = self.plans[self.task]
        for stage in plan.all_stages[self._stages_done : end]:
            if plan.from_scratch and self._stages_done == 0:
                assert self.model is not None
                restart(self.model, self._initial_weights)
            # In the plan's own order, on which a seeded loader's batches depend.
            named, at_hand = [*plan.stages, *plan.memory_stages][self._stages_done], self._at_hand(dataset)
            parts = {task: at_hand[task] for task in sorted(named, key=lambda task: task != self.task)}
            rng = generator(self.memory.seed, "shuffle", self.task, self._stages_done)
            found = Stage(parts, stage.is_review, self.with_task, self.transform, self.collate, rng)
            if self.memory.slots is not None and not (stage.is_review or stage.from_memory):
                found.online_pass = partial(self._online_pass, dataset, labels, stage.tasks, rng)
            if len(found):  # An online buffer may have dropped all that a review was to train on.
                yield found
            self._stages_done += 1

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
                self._keep_copies({int(positions[row]): _own_copy(new[row]) for row in taken.values()})

    def _keep_copies(self, new: dict[int, Any]) -> None:
        """Of an online buffer's samples: adds those of the unfinished task, and drops those that have left."""
        slots = self.memory.slots
        assert slots is not None
        self._samples += [{} for _ in range(len(self._samples), self.task + 1)]
        self._samples[self.task] |= new
        self._samples = [{i: own[i] for i in slots.kept(task).tolist()} for task, own in enumerate(self._samples)]
        self.memory.follow_slots()

    def _at_hand(self, dataset: Any) -> list[Any]:
        kept = [list(samples.values()) for samples in self._samples[: len(self.memory.kept)]]
        return kept if len(kept) > self.task else [*kept, dataset]

    def _copy_kept(self, dataset: Any) -> None:
        *old, new = (positions.tolist() for positions in self.memory.kept)
        self._samples = [{i: self._samples[task][i] for i in kept} for task, kept in enumerate(old)]
        self._samples.append({i: _own_copy(dataset[i]) for i in new})

    def _labels(self, samples: Any, task: int, numbers: dict[Hashable, int]) -> Tensor:
        """Classes by their `numbers`, which grow. With a head for each task, no two tasks share a class."""
        if not self.memory.buffer.needs_labels:
            return torch.zeros(len(samples), dtype=torch.long)
        head = task if self.with_task else None
        try:
            classes = [(head, _plain(self.label(samples[i]))) for i in range(len(samples))]
            return torch.tensor([numbers.setdefault(each, len(numbers)) for each in classes], dtype=torch.long)
        except (TypeError, KeyError, IndexError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"cannot find a sample's class ({error!r}): pass label=, or use TaskBalanced"
            ) from error

    def _probe(self, at_hand: Sequence[Any]) -> Probe:
        if self.model is None or self.loss is None:
            return Probe(NO_MODEL)

        def batches(task: int, size: int) -> Iterator[tuple[Any, int]]:
            data = Stage({task: at_hand[task]}, False, self.with_task)
            # With its own generator, a loader leaves the global one alone.
            loader = DataLoader(data, size, collate_fn=self.collate, generator=torch.Generator())
            return ((batch, min(size, len(data) - size * index)) for index, batch in enumerate(loader))

        tasks = [task for task, data in enumerate(at_hand) if len(data)]
        return LastLayerProbe(self.model, batches, self.loss, tasks, batch_size=64)


def _plain(label: Any) -> Hashable:
    value = label.item() if hasattr(label, "item") else label
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a class")
    return value


def _own_copy(sample: Any) -> Any:
    # Cloned first, since the copy of a view would hold its whole data set.
    return copy.deepcopy(apply_to_collection(sample, Tensor, lambda x: x.detach().clone(), allow_frozen=True))
