"""What is done to samples once, before they are stored: padding, permutations, rotations and corruptions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torchvision.transforms.v2.functional import InterpolationMode, rotate

from cl_replay.common.limits import check_samples
from cl_replay.common.seeding import derive_seed, generator
from cl_replay.data import storage
from cl_replay.data.augment import pad
from cl_replay.data.corruptions import Corruption, corrupt
from cl_replay.data.permuted_rows import PermutedRows
from cl_replay.data.split import DEFAULT_TASKS
from cl_replay.data.tasks import Samples
from cl_replay.errors import require


@dataclass(frozen=True)
class Preparation:
    """Applies these settings of `TaskStream`, which have the same names there."""

    pad_to: int | None
    kind: str
    num_tasks: int | None
    corruptions: dict[int, list[str] | str] | None
    corrupt_test: bool
    lazy: bool | None
    seed: int

    def __post_init__(self) -> None:
        require(
            not (self.lazy and (self.pad_to or self.chains or self.kind != "split")),
            "data.pad_to, data.corruptions and data.kind need the samples in memory: unset them, or data.lazy",
        )

    @cached_property
    def chains(self) -> dict[int, list[Corruption]]:
        """The corruptions of each task that has any."""
        return {
            int(task): [
                Corruption.parse(text, f"data.corruptions.{task}")
                for text in ([chain] if isinstance(chain, str) else chain)
            ]
            for task, chain in (self.corruptions or {}).items()
        }

    @property
    def variations(self) -> int:
        """How many tasks are made from each task of the split. Only a permuted or rotated stream has several."""
        return 1 if self.kind == "split" else self.num_tasks or DEFAULT_TASKS

    def varied(self, samples: Samples) -> list[Samples]:
        """Pads the samples, and returns them once for each of the `variations`."""
        x = pad(samples.x, self.pad_to)
        check_samples(f"{self.variations} tasks", [self.variations * len(x), *x.shape[1:]])
        return [replace(samples, x=self._variation(x, number)) for number in range(self.variations)]

    def finished(self, samples: Samples, task: int, outputs: list[int], is_test: bool) -> Samples:
        """Applies the task's corruptions, and replaces each label, which counts from 0, by its output."""
        chain = self.chains.get(task, [])
        if is_test:  # Its labels stay true.
            chain = [step for step in chain if self.corrupt_test and step.name != "label_noise"]
        return corrupt(samples, chain, derive_seed(self.seed, "corruption", task), len(outputs)).relabelled(outputs)

    def _variation(self, x: Any, number: int) -> Any:
        if self.kind == "permuted":
            pixels = x.shape[2:].numel() if x.ndim == 4 else x.shape[-1]
            order = torch.randperm(pixels, generator=generator(self.seed, "permutation", number))
            return PermutedRows(x, (order if number else torch.arange(pixels))[None])
        require(self.kind == "split" or x.ndim == 4, "a rotated stream needs images")
        angle = 180 * number / self.variations
        turned = (rotate(chunk, angle, InterpolationMode.BILINEAR) for chunk in storage.chunks(x))
        return storage.collect(turned, len(x)) if number else x
