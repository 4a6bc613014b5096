"""The base classes of buffers."""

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
    """The samples from which `Buffer.choose` picks: those kept of each old task, and all of the new task.

    Args:
        kept: For each old task, the positions of its kept samples in its training set.
        seen: The total number of samples that the old tasks had.
        labels: A function from a task's number to the classes of its samples on offer. A class has the same number
            in every task.
        probe: Computes the `features` and the `losses` of a task's samples on offer.
        generator: The generator to use for random choices.
    """

    kept: list[Tensor]
    seen: int
    labels: Callable[[int], Tensor]
    probe: Probe
    generator: torch.Generator

    @property
    def task(self) -> int:
        """The new task's number."""
        return len(self.kept)


class Buffer(Configurable):
    """The base class of buffers, which decide which samples are kept. Define `choose`.

    Example:
        ```python
        import torch

        from cl_replay.replay import Buffer


        class FirstTen(Buffer):
            def choose(self, offer):
                size = len(offer.labels(offer.task))
                return [*offer.kept, torch.arange(size)[:10]]
        ```
    """

    needs_labels = True
    """Whether the buffer looks at the samples' classes."""
    needs_network = False
    """Set this if the buffer uses `Offer.probe`. A run that has no network is then refused before it trains."""
    is_online = False
    """Whether each sample is offered to the buffer right after its training step."""

    def choose(self, offer: Offer) -> list[Tensor]:
        """Chooses the samples to keep, once a task has been learned. A sample that is dropped cannot come back.

        Args:
            offer: The samples to choose from.

        Returns:
            A tensor for each task so far, with the new task last. It holds positions in that task's training set.
        """
        raise UsageError(f"the buffer {type(self).__name__} must define choose")


class FixedCapacity(Buffer):
    """The base class of buffers whose room is shared by all tasks.

    Args:
        capacity: The largest number of samples to keep in all.
    """

    needs_labels = False

    def __init__(self, capacity: Count) -> None:
        self.capacity = capacity


class OnlineBuffer(FixedCapacity):
    """The base class of buffers that are updated after every training step.

    Define `observe`, or `observe_step` if the buffer needs the network.

    Args:
        capacity: The number of slots, each of which holds one sample.
    """

    is_online = True

    @property
    def sees_steps(self) -> bool:
        """Whether the buffer defines `observe_step`."""
        return type(self).observe_step is not OnlineBuffer.observe_step

    def observe(self, slots: Slots, labels: np.ndarray, rng: torch.Generator) -> np.ndarray:
        """Decides which of a step's new samples are kept.

        Args:
            slots: What the buffer holds now.
            labels: The classes of the new samples.
            rng: The generator to use for random choices.

        Returns:
            For each new sample, the slot that it takes, or -1 to discard it. Empty slots must be filled in order.
            If two samples take the same slot, the later one stays.
        """
        raise UsageError(
            f"{type(self).__name__} must define observe: observe_step is only for steps of a Classifier"
        )

    def observe_step(self, slots: Slots, step: Step) -> np.ndarray:
        """Does the job of `observe` for a buffer that needs the network. It works only in a `Classifier`.

        Args:
            slots: What the buffer holds now.
            step: The step that has just been taken. Its `batch` holds the new samples.
        """
        raise NotImplementedError


def even_shares(available: Sequence[int], capacity: int) -> list[int]:
    """Divides `capacity` as evenly as possible, so that no share exceeds its entry of `available`.

    Any remainder goes to the earliest entries.
    """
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
