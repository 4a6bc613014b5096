"""Which samples make up each step of an online pass, for the engines whose training step is not ours."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.seeding import generator
from cl_replay.errors import require
from cl_replay.replay.learner import Learner
from cl_replay.replay.retrieval import Retrieval


def check_retrieval(retrieval: Retrieval | None, learner: Learner) -> None:
    if retrieval is None:
        return
    require(learner.memory.buffer.is_online, "here a retrieval needs an online buffer, such as OnlineReservoir")
    require(
        not retrieval.needs_network and retrieval.loss == "mean",
        "here the training step is not ours, so the retrieval must be Uniform, with one mean loss",
    )
    if not (learner.strategy.replays and learner.strategy.learns_in_turn):
        name = type(learner.strategy).__name__
        warnings.warn(f"retrieval= has no effect, since {name} adds no memory to new batches", stacklevel=3)


def online_steps(
    learner: Learner, stage: list[int], retrieval: Retrieval, new: Tensor
) -> Iterator[list[tuple[int, int]]]:
    """For each step on a batch of `new` positions, the task and position of each sample to replay."""
    slots = learner.memory.slots
    assert slots is not None
    allowed = np.flatnonzero(np.isin(slots.tasks, stage if learner.strategy.replays else []))
    # Seeded by the batch too, since a later epoch leaves the memory as it is.
    rng = generator(learner.memory.seed, "retrieval", slots.seen, *new.tolist())
    for _ in range(retrieval.steps):
        chosen = allowed[torch.randperm(len(allowed), generator=rng)[: retrieval.samples].numpy()]
        yield list(zip(slots.tasks[chosen].tolist(), slots.positions[chosen].tolist(), strict=True))
