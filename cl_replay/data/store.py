"""A stream's samples, by row number."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cl_replay.common.devices import CPU, for_float64, free_bytes, send
from cl_replay.data.augment import crop_and_flip
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.tasks import Samples
from cl_replay.data.transforms import Transforms
from cl_replay.errors import require


class Store:
    """Holds the samples in tensors or in their files, and returns them with their augmentation.

    Args:
        train: The training rows of all tasks, one task after another. Their labels are the network's outputs.
        counts: How many of those rows each task has.
        test: Each task's held-out rows.
        next: For each task, the rows on which the model is scored before it trains on that task.
    """

    augment: Transforms | bool = False
    device = CPU
    train_features: Tensor | None = None
    test_features: list[Tensor] | None = None
    """A frozen backbone's features. The two are set only on the module's own copy of the store."""

    def __init__(self, train: Samples, counts: list[int], test: list[Samples], next: list[Samples]) -> None:
        self.train, self.test, self.next = train, test, next
        self.starts = [0, *itertools.accumulate(counts)]
        self.task_ids = torch.repeat_interleave(torch.tensor(counts, dtype=torch.long))
        self.files = train.x if isinstance(train.x, ImageFiles) else None

    def set_augment(self, augment: Transforms | bool) -> None:
        self.augment = augment
        if self.files is not None:
            self.files.decoder.set_augment(augment if isinstance(augment, Transforms) else None)

    def to(self, device: torch.device) -> None:
        """Moves the training set to the device, unless it would crowd out the network."""
        self.device, (x, y) = device, self.train
        require(
            x.dtype != torch.float64 or for_float64(device) == device,
            f"this data needs float64, which {device.type} lacks: centre it, or set trainer.accelerator to cpu",
        )
        if self.files is None:
            home = device if x.nbytes < free_bytes(device) / 4 else CPU
            self.train, self.task_ids = replace(self.train, x=x.to(home), y=y.to(home)), self.task_ids.to(home)

    def labels(self, task: int) -> Tensor:
        return self.train.y[self.starts[task] : self.starts[task + 1]]

    def view(self, rows: Tensor, rng: torch.Generator | None = None) -> Tensor:
        """Returns the inputs of these training rows, on the device. With `rng`, they get a new augmentation."""
        return next(self.views([rows], rng))

    def views(self, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> Iterator[Tensor]:
        """Yields the `view` of each of `batches`. Lazy images are decoded ahead of the caller."""
        x = self.train.x
        batches = [rows if rows.device == x.device else send(rows, x.device) for rows in batches]
        if isinstance(x, Tensor):
            inputs: Iterator[Tensor] = (x.index_select(0, rows) for rows in batches)
        elif self.files is not None and isinstance(self.augment, Transforms):
            inputs, rng = x.batches(batches, rng), None  # The decoder augments the full-size pictures.
        else:
            inputs = x.batches(batches)
        return (self._for_step(each, rng) for each in inputs)

    def _for_step(self, x: Tensor, rng: torch.Generator | None) -> Tensor:
        if x.device != self.device:
            x = send(x, self.device)
        if rng is None or not self.augment:
            return x
        return crop_and_flip(x, rng) if self.augment is True else self.augment.on_batch(x, rng)
