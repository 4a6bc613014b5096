"""Decodes lazy images in worker processes, at the moment when they are needed."""

import copy
import io
import math
import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import suggested_max_num_workers
from more_itertools import chunked
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from cl_replay.common.hashing import sha256
from cl_replay.data import storage
from cl_replay.data.readers.pictures import as_pixels, opened
from cl_replay.data.transforms import Transforms, isolated_draws
from cl_replay.errors import UsageError

MOST_WORKERS = 8


class Picture(NamedTuple):
    """An image file, with a digest of the content that it had when the data was read."""

    path: str
    digest: bytes
    content: bytes | None = None
    """The file's bytes, if the picture comes from a finished run's memory. The file itself may be gone."""

    @classmethod
    def at(cls, path: Path) -> "Picture":
        try:
            return cls(str(path.absolute()), _digest(path.read_bytes()))
        except OSError as error:
            raise UsageError(f"cannot read the image {path}: {error}") from error

    @classmethod
    def kept(cls, content: bytes) -> "Picture":
        return cls("a picture that the earlier run kept", _digest(content), content=content)

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        with suppress(OSError):
            content = Path(self.path).read_bytes()
            if _digest(content) == self.digest:
                return content
        raise UsageError(
            f"the image {self.path} has changed or gone since the data was read: put it back as it was, and go on "
            "by giving the run's last.ckpt to cl-replay fit as --ckpt_path"
        )


Request = list[tuple[Picture, int | None]]
"""A batch of pictures to decode. Each has the seed of its augmentation, or None for the test transform."""


class Decoder(Dataset):
    """Turns image files into uint8 tensors, through the workers of a `DataLoader`.

    Args:
        shape: The shape of one sample.
        test_transform: What to apply to a picture that is not augmented. With None, it is scaled and cropped to
            `shape`.
    """

    def __init__(self, shape: Sequence[int], test_transform: Transforms | None) -> None:
        self.shape, self.test_transform = list(shape), test_transform
        self.augment: Transforms | None = None
        self._workers = worker_count()
        self._idle: list[DataLoader] = []

    def set_augment(self, augment: Transforms | None) -> None:
        self.augment = augment
        self.stop_workers()  # They still hold the earlier augmentation.

    def stop_workers(self) -> None:
        self._idle = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def full_size(self, picture: Picture, size: tuple[int, int] | None = None) -> Tensor:
        with opened(picture.path, io.BytesIO(picture.read())) as image:
            pixels = as_pixels(image, "L" if self.shape[0] == 1 else "RGB", size)
        return torch.from_numpy(np.array(np.atleast_3d(pixels))).permute(2, 0, 1)

    def batches(self, requests: Sequence[Request]) -> Iterator[Tensor]:
        """Yields one batch for each request. The workers decode ahead of the caller."""
        if not requests:
            return
        # If there are fewer requests than workers, each is cut into pieces so that no worker is idle.
        shares = math.ceil(max(1, self._workers) / len(requests))
        pieces = [list(chunked(request, math.ceil(len(request) / shares) or 1)) for request in requests]
        # A step may ask for replayed pictures in the middle of an epoch, and then gets a second loader.
        idle = self._idle
        loader = idle.pop() if idle else self._loader()
        loader.sampler[:] = chain(*pieces)  # type: ignore[index]
        answers = iter(loader)
        for of_request in pieces:
            found = [next(answers) for _ in of_request]
            if errors := [each for each in found if isinstance(each, str)]:
                raise UsageError(errors[0])
            if of_request is pieces[-1]:
                idle.append(loader)
            yield torch.cat(found) if found else torch.empty(0, *self.shape, dtype=torch.uint8)

    def __getitem__(self, request: Request) -> Tensor | str:
        """Decodes one batch. An error is returned as text, because a loader would add a traceback to it."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1)  # As in a worker, so that sums are rounded alike.
            with isolated_draws():
                return default_collate([self._image(*each) for each in request])
        except UsageError as error:
            return str(error)
        finally:
            torch.set_num_threads(threads)

    def _image(self, picture: Picture, seed: int | None) -> Tensor:
        transforms = self.test_transform if seed is None else self.augment
        if transforms is None:
            return self.full_size(picture, (self.shape[2], self.shape[1]))
        image = self.full_size(picture)
        try:
            return transforms.on_image(image, seed or 0, self.shape)
        except UsageError as error:
            raise UsageError(f"{picture.path}: {error}") from error

    def _loader(self) -> DataLoader:
        return DataLoader(
            # A copy with no loaders, so that the workers end as soon as their loader is dropped.
            copy.copy(self),
            batch_size=None,
            sampler=[],
            num_workers=self._workers,
            persistent_workers=self._workers > 0,
            generator=torch.Generator(),  # Or it would draw from the global one.
        )


def worker_count() -> int:
    """Returns CL_REPLAY_WORKERS if it is set, and otherwise this process's share of the cores."""
    share = min(MOST_WORKERS, suggested_max_num_workers(storage.processes()) + 1)
    may_have_children = not multiprocessing.current_process().daemon
    return storage.from_environment("CL_REPLAY_WORKERS", share if may_have_children else 0)


def _digest(content: bytes) -> bytes:
    return bytes.fromhex(sha256([content]))[:16]
