"""The logits that some objectives keep with the buffer's samples."""

import torch
from torch import Tensor


class StoredLogits:
    """For each finished task, the kept positions and a row of logits for each."""

    def __init__(self, tasks: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self.tasks = tasks or []

    def add_task(self, kept: list[Tensor], logits: Tensor) -> None:
        """`kept` is the whole memory, which may have shrunk, and `logits` are for its last task."""
        self.tasks = [(now, self.of(task, now)) for task, now in enumerate(kept[:-1])]
        self.tasks.append((kept[-1].clone(), logits.cpu()))

    def of(self, task: int, positions: Tensor) -> Tensor:
        known, logits = self.tasks[task]
        ordered, order = known.sort()
        return logits[order[torch.searchsorted(ordered, positions)]]
