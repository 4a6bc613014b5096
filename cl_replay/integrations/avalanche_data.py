"""Avalanche's experiences as tasks, and the batch samplers that mix them with replayed samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from more_itertools import split_into
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.learner import Learner
from cl_replay.replay.loop.base import ClassNumbers, online_steps
from cl_replay.replay.loop.input_checks import as_classes, require_samples
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.retrieval import Retrieval


class TaskData:
    """One experience, or the pieces into which an online stream has cut one.

    Args:
        experience: The experience, or its first piece.
        numbers: The numbers of the classes so far, to which new classes are added. With None, all samples are of
            class 0.
    """

    def __init__(self, experience: Any, numbers: ClassNumbers | None) -> None:
        require_samples(experience.dataset, "an experience")
        self.origin, self.numbers = origin_of(experience), numbers
        self.size = len((self.origin or experience).dataset)
        self.pieces: dict[str, list[Any]] = {"train": [], "eval": []}
        """The pieces' data sets, with each of Avalanche's two groups of transforms."""
        self.labels: list[int] = []
        self.add(experience)

    def add(self, experience: Any) -> None:
        data = experience.dataset
        self.pieces["train"].append(data.train())
        self.pieces["eval"].append(data.eval())
        self.collate = data.collate_fn
        self.labels += [0] * len(data) if self.numbers is None else _labels(data, self.numbers)
        # Avalanche does not mark the last piece where the size of a piece divides that of the experience.
        self.is_complete = (
            self.origin is None
            or (piece := experience.logging()).is_last_subexp
            or len(self.pieces["train"]) == piece.sub_stream_length
        )


def _labels(data: Any, numbers: ClassNumbers) -> list[int]:
    """The number of each sample's class. One target under two task labels makes two classes."""
    classes = as_classes(_heads_and_targets(data), "give the data set `targets`")
    for each in sorted(set(classes)):
        numbers.setdefault(each, len(numbers))
    return [numbers[each] for each in classes]


def _heads_and_targets(data: Any) -> Iterator[tuple[int, Any]]:
    if hasattr(data, "targets"):
        yield from zip(map(int, getattr(data, "targets_task_labels", [0] * len(data))), data.targets, strict=True)
        return
    for sample in map(data.eval().__getitem__, range(len(data))):
        yield int(sample[-1]) if len(sample) > 2 else 0, sample[1]


def origin_of(experience: Any) -> Any:
    """The experience that this is a piece of, if it is one."""
    if "origin_experience" not in vars(experience):
        return None
    origin = experience.logging().origin_experience
    require(origin is not None, "the pieces of this online stream belong to no task, and a strategy plans by tasks")
    return origin


@dataclass
class Batches:
    """A batch sampler for a stage. It follows `shuffle` and `drop_last` in the `options` given to `train`."""

    recipe: Recipe
    new: int
    memory: int
    rng: torch.Generator
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.sizes = list(map(len, self.recipe.batches(self.new, self.memory, torch.Generator())))
        if self.options.get("drop_last") and (full := sum(self.sizes) // self.recipe.batch_size):
            self.sizes = [self.recipe.batch_size] * full

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[list[int]]:
        rows = torch.cat(self.recipe.batches(self.new, self.memory, self.rng))
        if not self.options.get("shuffle", True):
            rows[rows < self.new] = torch.arange(self.new)
        return split_into(rows.tolist(), self.sizes)


@dataclass
class OnlineBatches:
    """A batch sampler that adds replayed samples to each batch of new ones, and then offers those to the buffer.

    It indexes all tasks' samples joined together, where each task begins at its entry in `starts`. `new` has the
    positions in the last task to train on, and `labels` their classes. What the buffer keeps does not depend on the
    weights, so a loader may read ahead.
    """

    learner: Learner
    stage: list[int]
    retrieval: Retrieval
    starts: list[int]
    new: Tensor
    labels: Tensor
    batches: Batches

    def __len__(self) -> int:
        return len(self.batches) * self.retrieval.steps

    def __iter__(self) -> Iterator[list[int]]:
        memory: Any = self.learner.memory
        offered = set(memory.slots.offered)
        for rows in self.batches:
            positions = self.new[rows]
            for chosen in online_steps(self.learner, self.stage, self.retrieval, positions):
                kept = [self.starts[task] + position for task, position in chosen]
                yield (self.starts[-1] + positions).tolist() + kept
            if fresh := [row for row in rows if int(self.new[row]) not in offered]:
                memory.observe(self.new[fresh], self.labels[fresh])
