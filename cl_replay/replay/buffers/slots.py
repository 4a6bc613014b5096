"""What an online buffer holds."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Slots:
    """The contents of an online buffer. `len(slots)` is the number of filled slots.

    Attributes:
        seen: How many samples have been offered to the buffer so far.
        seen_by_class: The same count for each class.
    """

    def __init__(self) -> None:
        self.held = np.empty((3, 0), np.int64)
        """The rows `tasks`, `positions` and `labels`."""
        self.seen = 0
        self.seen_by_class: Counter[int] = Counter()
        self.offered: list[int] = []
        """The positions of the unfinished task that have been offered."""

    @property
    def tasks(self) -> np.ndarray:
        """The task of the sample in each filled slot."""
        return self.held[0]

    @property
    def positions(self) -> np.ndarray:
        """The position of each slot's sample in its task's training set."""
        return self.held[1]

    @property
    def labels(self) -> np.ndarray:
        """The class of the sample in each filled slot."""
        return self.held[2]

    def __len__(self) -> int:
        return len(self.tasks)

    def fill(self, places: np.ndarray, task: int, positions: np.ndarray, labels: np.ndarray) -> dict[int, int]:
        """Puts new samples in their `places`. Returns a dict from each changed slot to the new sample's row."""
        taken = {place: row for row, place in enumerate(places.tolist()) if place >= 0}
        if (more := places.max(initial=-1) + 1 - len(self)) > 0:
            self.held = np.pad(self.held, [(0, 0), (0, more)])
        for slot, row in taken.items():
            self.held[:, slot] = task, positions[row], labels[row]
        self.seen += len(labels)
        self.seen_by_class.update(labels.tolist())
        self.offered += positions.tolist()
        return taken

    def kept(self, task: int) -> Tensor:
        """The positions of a task's kept samples, in the order of their slots."""
        return torch.from_numpy(self.positions[self.tasks == task])

    def not_offered(self, positions: Tensor) -> Tensor:
        return positions[~torch.isin(positions, torch.tensor(self.offered, dtype=torch.long))]

    def state_dict(self) -> dict[str, Any]:
        return {
            "held": torch.tensor(self.held),
            "seen_by_class": torch.tensor(list(self.seen_by_class.items())),
            "offered": torch.tensor(self.offered, dtype=torch.long),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = state["held"].cpu().numpy().copy()
        self.seen_by_class = Counter(dict(state["seen_by_class"].tolist()))
        self.seen, self.offered = self.seen_by_class.total(), state["offered"].tolist()
