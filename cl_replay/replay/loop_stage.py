"""A stage as a user's own loop gets it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from cl_replay.errors import require


@dataclass
class Stage(Dataset):
    """A stage's data: the new task's samples, then the replayed ones. Shuffle it, or use `batches`."""

    parts: dict[int, Any]
    is_review: bool
    with_task: bool = False
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    generator: torch.Generator = field(default_factory=torch.Generator)
    online_pass: Callable[[int], Iterator[list[tuple[int, Any]]]] | None = None
    """With an online buffer: for a batch size, the tasks and samples of each step."""

    @property
    def tasks(self) -> list[int]:
        return list(self.parts)

    def batches(self, batch_size: int) -> Iterator[Any]:
        """One shuffled epoch. With an online buffer, a batch is `batch_size` new samples, then replayed ones."""
        require(batch_size > 0, f"batch_size must be above 0, not {batch_size}")
        if self.online_pass is None:
            yield from DataLoader(self, batch_size, shuffle=True, collate_fn=self.collate, generator=self.generator)
            return
        for step in self.online_pass(batch_size):
            yield (self.collate or torch.utils.data.default_collate)([self._item(*pair) for pair in step])

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def __getitem__(self, index: int) -> Any:
        require(self.online_pass is None, "an online buffer changes at every step: loop over stage.batches(size)")
        index = range(len(self))[index]
        for task, samples in self.parts.items():
            if index < len(samples):
                return self._item(task, samples[index])
            index -= len(samples)

    def _item(self, task: int, sample: Any) -> Any:
        sample = self.transform(sample) if self.transform else sample
        return (sample, task) if self.with_task else sample
