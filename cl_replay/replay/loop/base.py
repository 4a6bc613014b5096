"""What `ReplayLoop` and the Avalanche plugin share. In both, the model and the training step are the user's."""

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cl_replay.common.seeding import generator, resolve_seed
from cl_replay.errors import require
from cl_replay.replay.buffers import Buffer
from cl_replay.replay.learner import Learner
from cl_replay.replay.plan import Strategy
from cl_replay.replay.retrieval import Retrieval
from cl_replay.replay.similarity import Probe
from cl_replay.replay.similarity.probe import LastLayerProbe, sized_batches

ClassNumbers = dict[Hashable, int]
"""The number by which the buffer knows each class. A class is a pair of a head and a label."""


class ReplayBase:
    """Holds the `Learner`, and checks the seed and the retrieval."""

    def __init__(self, strategy: Strategy, buffer: Buffer, seed: int | None, retrieval: Retrieval | None) -> None:
        super().__init__()
        self.learner = Learner(strategy, buffer, resolve_seed(seed))
        self.memory, self.plans = self.learner.memory, self.learner.plans
        self.retrieval = retrieval
        self._class_numbers: ClassNumbers = {}
        self._initial_weights: dict[str, Tensor] = {}
        # Only `seed_everything` leaves a record of the user's seed, against which the global one can be checked.
        if (
            seed is None
            and "transformers.trainer" in sys.modules
            and os.getenv("PL_GLOBAL_SEED") != str(self.memory.seed)
        ):
            warnings.warn(
                f"this run takes the global seed, {self.memory.seed}, which a Hugging Face Trainer resets when it "
                "is built: pass seed= here and to TrainingArguments",
                stacklevel=4,
            )
        if retrieval is None:
            return
        require(self.memory.buffer.is_online, "retrieval= needs an online buffer, such as OnlineReservoir")
        require(
            not retrieval.needs_network and retrieval.loss == "mean",
            "with your own training step, the retrieval must be Uniform, with loss='mean'",
        )
        if not (strategy.replays and strategy.learns_in_turn):
            warnings.warn(
                f"retrieval= has no effect, since {type(strategy).__name__} adds no memory to new batches",
                stacklevel=4,
            )


def probe_of(
    model: nn.Module, loss: Callable[[Any], Tensor], sets: Sequence[Any], collate: Any, batch_size: int
) -> Probe:
    """A probe that measures the model on `sets`, which holds the samples that each task may use."""
    tasks = [task for task, data in enumerate(sets) if len(data)]
    return LastLayerProbe(
        model, lambda task, size: sized_batches(sets[task], size, collate), loss, tasks, batch_size
    )


def online_steps(
    learner: Learner, stage: list[int], retrieval: Retrieval, new: Tensor
) -> Iterator[list[list[int]]]:
    """Yields, for each step on the samples at the positions `new`, the task and position of each one to replay."""
    slots: Any = learner.memory.slots
    allowed = np.flatnonzero(np.isin(slots.tasks, stage if learner.strategy.replays else []))
    # The batch is part of the seed, since `slots.seen` no longer changes after the first epoch.
    rng = generator(learner.memory.seed, "retrieval", slots.seen, *new.tolist())
    for _ in range(retrieval.steps):
        chosen = allowed[torch.randperm(len(allowed), generator=rng)[: retrieval.samples].numpy()]
        yield slots.held[:2, chosen].T.tolist()
