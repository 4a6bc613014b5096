"""Buffers that are offered each sample right after its training step."""

import numpy as np
import torch

from cl_replay.replay.buffers.base import OnlineBuffer
from cl_replay.replay.buffers.slots import Slots

NOT_KEPT = -1


class OnlineReservoir(OnlineBuffer):
    """Keeps a uniform sample of everything seen so far, and updates it after every step.

    This is the reservoir sampling of "On Tiny Episodic Memories in Continual Learning".

    Args:
        capacity: The largest number of samples to keep.

    Example:
        ```python
        from cl_replay.replay import OnlineReservoir, Uniform
        from cl_replay.training import Classifier

        model = Classifier(buffer=OnlineReservoir(500), retrieval=Uniform(samples=10))
        ```
    """

    def observe(self, slots: Slots, labels: np.ndarray, rng: torch.Generator) -> np.ndarray:
        chances, rows = torch.rand(len(labels), generator=rng, dtype=torch.float64).numpy(), np.arange(len(labels))
        empty = len(slots) + rows  # Not `slots.seen`, since a user may have removed samples.
        places = np.where(empty < self.capacity, empty, chances * (slots.seen + rows + 1)).astype(np.int64)
        return np.where(places < self.capacity, places, NOT_KEPT)


class OnlineClassBalanced(OnlineBuffer):
    """Keeps equally many samples of each class, and updates them after every step.

    A class takes slots from the largest class until it is equally large. From then on, it keeps a uniform sample of
    its own. The method is from "Online Continual Learning from Imbalanced Data".

    Args:
        capacity: The largest number of samples to keep.
    """

    needs_labels = True

    def observe(self, slots: Slots, labels: np.ndarray, rng: torch.Generator) -> np.ndarray:
        held, seen, places = slots.labels.copy(), slots.seen_by_class.copy(), np.full(len(labels), NOT_KEPT)
        chances = torch.rand(len(labels), generator=rng, dtype=torch.float64).tolist()
        for row, (label, chance) in enumerate(zip(labels.tolist(), chances, strict=True)):
            seen[label] += 1
            if len(held) < self.capacity:
                places[row], held = len(held), np.append(held, label)
                continue
            counts = np.bincount(held, minlength=label + 1)
            if counts[label] + 1 == seen[label] and counts[label] < counts.max():
                largest = np.flatnonzero(counts[held] == counts.max())
                places[row] = largest[int(chance * len(largest))]
                held[places[row]] = label
            elif chance * seen[label] < counts[label]:
                places[row] = np.flatnonzero(held == label)[int(chance * seen[label])]
        return places
