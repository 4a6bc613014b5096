"""Buffers that are offered each sample right after its training step."""

import numpy as np
import torch

from cl_replay.replay.buffers.base import OnlineBuffer
from cl_replay.replay.buffers.slots import Slots

NOT_KEPT = -1


class OnlineReservoir(OnlineBuffer):
    """A uniform sample of all seen so far, as in "On Tiny Episodic Memories in Continual Learning"."""

    def observe(self, slots: Slots, labels: np.ndarray, rng: torch.Generator) -> np.ndarray:
        chances, rows = torch.rand(len(labels), generator=rng, dtype=torch.float64).numpy(), np.arange(len(labels))
        empty = len(slots) + rows  # Fewer than were seen, once samples have been removed.
        places = np.where(empty < self.capacity, empty, chances * (slots.seen + rows + 1)).astype(np.int64)
        return np.where(places < self.capacity, places, NOT_KEPT)


class OnlineClassBalanced(OnlineBuffer):
    """From "Online Continual Learning from Imbalanced Data".

    A class takes slots from the largest until it is as large, and from then on is a reservoir of its own.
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
