"""What a buffer is asked when a task enters it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cl_replay.errors import UsageError
from cl_replay.replay.buffers.slots import Slots
from cl_replay.replay.parts.access import Step
from cl_replay.replay.similarity import Probe
from cl_replay.settings.description import Configurable
from cl_replay.settings.type_checks import Count


@dataclass
class Offer:
    """The samples to choose from: what is kept of each old task, and all of the new one."""

    kept: list[Tensor]
    """For each old task, the positions in its training set. What was dropped cannot come back."""
    seen: int
    """How many samples the old tasks had in all."""
    labels: Callable[[int], Tensor]
    """The classes of a task's samples on offer. A class has the same number in every task."""
    probe: Probe
    """Gives the `features` and the `losses` of a task's samples on offer."""
    generator: torch.Generator

    @property
    def task(self) -> int:
        """The new task's number."""
        return len(self.kept)


class Buffer(Configurable):
    """Decides which samples are kept. Define `choose`."""

    needs_labels = True
    needs_network = False
    """Whether it uses `Offer.probe`. An engine with no network then refuses it before training."""
    is_online = False
    """Whether it is offered each sample after its step, through `observe`."""

    def choose(self, offer: Offer) -> list[Tensor]:
        """The positions to keep in each task's training set, the new task last."""
        raise UsageError(f"the buffer {type(self).__name__} must define choose")


class FixedCapacity(Buffer):
    """A buffer that all tasks share.

    Args:
        capacity: The most samples kept in all.
    """

    needs_labels = False

    def __init__(self, capacity: Count) -> None:
        self.capacity = capacity


class OnlineBuffer(FixedCapacity):
    """Define `observe` or `observe_step`."""

    is_online = True

    @property
    def sees_steps(self) -> bool:
        return type(self).observe_step is not OnlineBuffer.observe_step

    def observe(self, slots: Slots, labels: np.ndarray, rng: torch.Generator) -> np.ndarray:
        """For each new sample the slot that it takes, or -1. Empty slots must be taken in order.

        Of two samples that take one slot, the later stays.
        """
        raise UsageError(
            f"{type(self).__name__} must define observe: observe_step is only for steps of a Classifier"
        )

    def observe_step(self, slots: Slots, step: Step) -> np.ndarray:
        """In place of `observe`, for a buffer that measures the network. `step.batch` holds the new samples."""
        raise NotImplementedError


def even_shares(available: Sequence[int], capacity: int) -> list[int]:
    """Divide `capacity` as evenly as `available` allows, with the remainder to the earliest."""
    left = capacity
    for filled, size in enumerate(sorted(available)):
        level, remainder = divmod(left, len(available) - filled)
        if size > level:
            favoured = [task for task, have in enumerate(available) if have > level][:remainder]
            shares = [min(have, level) for have in available]
            for task in favoured:
                shares[task] += 1
            return shares
        left -= size
    return list(available)
