"""Samples that stay in their files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.data.decoding import Decoder, Picture, Request
from cl_replay.data.transforms import TRIED_IMAGES, Transforms, draw_seeds
from cl_replay.data.virtual_rows import VirtualRows
from cl_replay.hashing import checksum


class ImageFiles(VirtualRows):
    """A read-only tensor whose rows are these pictures, as they are tested."""

    WHY_READ_ONLY = "lazy images stay in their files"
    pictures: Sequence[Picture]
    decoder: Decoder

    def __new__(cls, pictures: Sequence[Picture], decoder: Decoder) -> Self:
        self = Tensor._make_wrapper_subclass(cls, (len(pictures), *decoder.shape), dtype=torch.uint8)
        self.pictures, self.decoder = pictures, decoder
        return self

    @classmethod
    def joined(cls, parts: Sequence[Tensor]) -> Self:
        """`torch.cat`, with the last one's decoder. A part that is a plain tensor must be empty."""
        own = [part for part in parts if isinstance(part, cls)]
        assert sum(map(len, own)) == sum(map(len, parts))
        return cls([picture for part in own for picture in part.pictures], own[-1].decoder)

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)([self.pictures[row] for row in rows.tolist()], self.decoder)

    def identities(self) -> Tensor:
        """For each row, a digest of its file and of how that is decoded."""
        transform = self.decoder.test_transform
        how = bytes.fromhex(checksum([self.decoder.shape, transform and transform.described]))[:8]
        digests = np.frombuffer(b"".join(picture.digest + how for picture in self.pictures), np.uint8)
        return torch.from_numpy(digests.copy()).view(-1, 24)

    def batches(self, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> Iterator[Tensor]:
        """For each tensor of row numbers. With `rng`, the full-size pictures get the decoder's augmentation."""
        requests: list[Request] = []
        for rows in batches:
            seeds = itertools.repeat(None) if rng is None else draw_seeds(len(rows), rng)
            requests.append([(self.pictures[row], seed) for row, seed in zip(rows.tolist(), seeds, strict=False)])
        decoded = self.decoder.batches([request for request in requests if request])
        return (next(decoded) if request else self._form()[:0].clone() for request in requests)

    def try_out(self, transforms: Transforms, is_random: bool = True) -> None:
        pictures = self.pictures[:: max(1, len(self) // TRIED_IMAGES)][:TRIED_IMAGES]
        images = [self.decoder.full_size(picture) for picture in pictures]
        transforms.check(images, self.decoder.shape, is_random=is_random)

    def _form(self) -> Tensor:
        return torch.empty((), dtype=torch.uint8).expand(len(self.pictures), *self.decoder.shape)

    def _rows(self, index: Any) -> Tensor:
        rows = torch.arange(len(self))[index]
        chunks = self.batches(rows.flatten().split(storage.chunk_rows(self.shape)))
        return storage.collect(chunks, rows.numel()).view(*rows.shape, *self.decoder.shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.pictures, self.decoder)


def in_batches(x: Tensor, size: int, among: slice = slice(None)) -> Iterator[Tensor]:
    """The rows `among` of any samples, so many at a time."""
    if isinstance(x, ImageFiles):
        rows = torch.arange(len(x))[among]
        return x.batches(rows.split(size) if len(rows) else [])
    x = x[among]
    return (x[start : start + size] for start in range(0, len(x), size))
