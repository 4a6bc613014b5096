"""Replay inside your own training loop."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from cl_replay.errors import UsageError, require
from cl_replay.replay.buffers import Buffer, Memory, PerClass
from cl_replay.replay.plan import Context, Plan, Strategy, make_plan
from cl_replay.replay.probe import LastLayerProbe
from cl_replay.replay.similarity import Probe
from cl_replay.seeding import resolve_seed

FORMAT = 1


@dataclass
class Stage(Dataset):
    """A stage's data: the new task's samples, then the replayed ones. Shuffle it in your loader."""

    parts: dict[int, Any]
    is_review: bool
    with_task: bool = False
    transform: Callable[[Any], Any] | None = None

    @property
    def tasks(self) -> list[int]:
        return list(self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        for task, samples in self.parts.items():
            if index < len(samples):
                sample = self.transform(samples[index]) if self.transform else samples[index]
                return (sample, task) if self.with_task else sample
            index -= len(samples)


class ReplayLoop:
    """Turns each new task's data set into the stages to train, and keeps copies of the buffer's samples.

    Args:
        strategy: Any strategy.
        buffer: Any buffer.
        model: With `loss`, lets a strategy measure similarity. Its last linear layer counts as the head.
        loss: The mean loss of a batch, as your loader would give it.
        label: A sample's class, for `PerClass`.
        with_task: Give `(sample, task)` pairs, for a model with several heads.
        transform: Augmentation, applied whenever a sample is read. The data set's own would be frozen into
            the stored copies.
        collate: Makes batches for `loss`, if the default does not suit your samples.
        seed: For the buffer. By default the one last given to `torch.manual_seed`.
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
    ) -> None:
        require((model is None) == (loss is None), "give ReplayLoop both model and loss, or neither")
        self.strategy = strategy
        self.memory = Memory(buffer, resolve_seed(seed))
        self.model, self.loss, self.label = model, loss, label
        self.with_task, self.transform, self.collate = with_task, transform, collate
        self.plans: list[Plan] = []
        self._samples: list[dict[int, Any]] = []
        self._stages_done = 0

    @property
    def task(self) -> int:
        """How many tasks are finished."""
        return len(self._samples)

    def stages(self, dataset: Any) -> Iterator[Stage]:
        """The task enters the buffer when this is exhausted. After a break, the unfinished stage comes again."""
        require(
            hasattr(dataset, "__getitem__") and len(dataset), "a task must be a data set with samples and a length"
        )
        task, labels = self.task, self._labels(dataset)
        at_hand = [*(list(samples.values()) for samples in self._samples), dataset]
        if len(self.plans) == task:
            context = Context([*map(len, at_hand)], self._probe(at_hand), self.memory.seed, self.plans)
            self.plans.append(make_plan(self.strategy, context))
        plan = self.plans[task]
        require(plan.sizes[-1] == len(dataset), f"task {task} is unfinished, and had {plan.sizes[-1]} samples")
        for stage in plan.stages[self._stages_done :]:
            parts = {source: at_hand[source] for source in sorted(stage, key=lambda source: source != task)}
            yield Stage(parts, task not in stage, self.with_task, self.transform)
            self._stages_done += 1
        self.memory.add_task(labels)
        *old, new = (positions.tolist() for positions in self.memory.kept)
        self._samples = [{i: samples[i] for i in kept} for samples, kept in zip(self._samples, old, strict=True)]
        self._samples.append({i: _own_copy(dataset[i]) for i in new})
        self._stages_done = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "seed": self.memory.seed,
            "memory": self.memory.state_dict(),
            "samples": [dict(samples) for samples in self._samples],
            "plans": [asdict(plan) for plan in self.plans],
            "stages_done": self._stages_done,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(state["format"] <= FORMAT, f"this state has format {state['format']}, from a later cl_replay")
        self.memory.seed = state["seed"]
        self.memory.load_state_dict(state["memory"])
        self._samples = [dict(samples) for samples in state["samples"]]
        self.plans = [Plan(**plan) for plan in state["plans"]]
        self._stages_done = state["stages_done"]

    def _labels(self, dataset: Any) -> Tensor:
        if not self.memory.buffer.needs_labels:
            return torch.zeros(len(dataset), dtype=torch.long)
        numbers: dict[Hashable, int] = {}
        try:
            labels = (self.label(dataset[i]) for i in range(len(dataset)))
            return torch.tensor([numbers.setdefault(_plain(label), len(numbers)) for label in labels])
        except (TypeError, KeyError, IndexError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"cannot find a sample's class ({error!r}): pass label=, or use TaskBalanced"
            ) from error

    def _probe(self, at_hand: Sequence[Any]) -> Probe:
        if self.model is None or self.loss is None:
            return Probe("pass model= and loss= to ReplayLoop")

        def batches(task: int) -> Iterator[tuple[Any, int]]:
            data = Stage({task: at_hand[task]}, False, self.with_task)
            # With its own generator, a loader leaves the global one alone.
            loader = DataLoader(data, 64, collate_fn=self.collate, generator=torch.Generator())
            return ((batch, min(64, len(data) - 64 * index)) for index, batch in enumerate(loader))

        return LastLayerProbe(
            self.model, batches, self.loss, [task for task, data in enumerate(at_hand) if len(data)]
        )


def _plain(label: Any) -> Hashable:
    value = label.item() if hasattr(label, "item") else label
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a class")
    return value


def _own_copy(sample: Any) -> Any:
    # Cloned first, since the copy of a view would hold its whole data set.
    return copy.deepcopy(apply_to_collection(sample, Tensor, lambda x: x.detach().clone(), allow_frozen=True))
