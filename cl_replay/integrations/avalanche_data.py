"""An Avalanche host's experiences as tasks, and batches of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from cl_replay.errors import UsageError, require
from cl_replay.replay.learner import Learner
from cl_replay.replay.loop.input_checks import NOT_INDEXED, as_class, finding_classes, require_samples
from cl_replay.replay.loop.online_pass import online_steps
from cl_replay.replay.recipe import Recipe
from cl_replay.replay.retrieval import Retrieval


@dataclass
class TaskData:
    """One experience, or the pieces into which an online stream has cut one."""

    size: int
    origin: Any = None
    pieces: list[Any] = field(default_factory=list)
    is_complete: bool = False
    _adapted: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def starting_with(cls, experience: Any) -> "TaskData":
        require_samples(experience.dataset, "an experience")
        try:
            with torch.random.fork_rng(devices=[]):  # A transform may draw.
                experience.dataset.eval()[0]
        except NotImplementedError as error:  # Avalanche's wrapper hides an IterableDataset's type.
            raise UsageError(NOT_INDEXED) from error
        origin = origin_of(experience)
        return cls(len((experience if origin is None else origin).dataset), origin)

    def add(self, experience: Any) -> None:
        self.pieces.append(experience.dataset)
        if self.origin is None:
            self.is_complete = True
            return
        # Avalanche does not mark the last piece where the size of a piece divides that of the experience.
        piece = experience.logging()
        self.is_complete = piece.is_last_subexp or len(self.pieces) == piece.sub_stream_length

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def samples(self, transforms: str) -> ConcatDataset:
        # Each piece is adapted once, since an online stream asks again for every piece.
        adapted = self._adapted.setdefault(transforms, [])
        adapted += [getattr(piece, transforms)() for piece in self.pieces[len(adapted) :]]
        return ConcatDataset(adapted)

    def classes(self, first_piece: int = 0) -> list[tuple[int, int]]:
        """Each sample's task label and target."""
        pairs = (pair for piece in self.pieces[first_piece:] for pair in _heads_and_targets(piece))
        with finding_classes("give the data set `targets`"):
            return [(int(head), as_class(target)) for head, target in pairs]


def _heads_and_targets(piece: Any) -> list[tuple[Any, Any]]:
    if hasattr(piece, "targets"):
        return list(zip(getattr(piece, "targets_task_labels", [0] * len(piece)), piece.targets, strict=True))
    samples = map(piece.eval().__getitem__, range(len(piece)))
    return [(sample[-1] if len(sample) > 2 else 0, sample[1]) for sample in samples]


def origin_of(experience: Any) -> Any:
    """The experience that this is a piece of, if it is one."""
    if "origin_experience" not in vars(experience):
        return None
    origin = experience.logging().origin_experience
    require(origin is not None, "the pieces of this online stream belong to no task, and a strategy plans by tasks")
    return origin


@dataclass
class Batches:
    """A new shuffle for each pass. `shuffle` and `drop_last` are the options of Avalanche's `train`."""

    recipe: Recipe
    new: int
    memory: int
    rng: torch.Generator
    shuffle: bool = True
    drop_last: bool = False

    def __len__(self) -> int:
        return len(self.sizes())

    def sizes(self) -> list[int]:
        return [len(batch) for batch in self._draw(torch.Generator())]

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self._draw(self.rng))

    def _draw(self, rng: torch.Generator) -> list[Tensor]:
        batches = self.recipe.batches(self.new, self.memory, rng)
        rows, size = torch.cat(batches), self.recipe.batch_size
        if not self.shuffle:
            rows[rows < self.new] = torch.arange(self.new)
        if self.drop_last and len(rows) >= size:
            return list(rows[: len(rows) // size * size].split(size))
        return list(rows.split([len(batch) for batch in batches]))


@dataclass
class OnlineBatches:
    """Rows count through all samples of all tasks, whose first rows are `starts`. `new` are those to train on.

    What the buffer keeps does not depend on the weights, so a loader may read ahead.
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
        memory = self.learner.memory
        assert memory.slots is not None
        offered = set(memory.slots.offered)
        for rows in self.batches:
            positions = self.new[rows]
            for chosen in online_steps(self.learner, self.stage, self.retrieval, positions):
                kept = [self.starts[task] + position for task, position in chosen]
                yield [*(self.starts[-1] + positions).tolist(), *kept]
            if fresh := [row for row in rows if int(self.new[row]) not in offered]:
                memory.observe(self.new[fresh], self.labels[fresh])
