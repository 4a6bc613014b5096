"""Lazy images, which stay in their files until they are needed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.hashing import checksum
from cl_replay.data.decoding import Decoder, Picture, Request
from cl_replay.data.transforms import draw_seeds
from cl_replay.data.virtual_rows import VirtualRows


class ImageFiles(VirtualRows):
    """Stands in for a tensor of images. Indexing it decodes those pictures, without augmentation."""

    def __init__(self, pictures: Sequence[Picture], decoder: Decoder) -> None:
        super().__init__([len(pictures), *decoder.shape], torch.uint8)
        self.pictures, self.decoder = pictures, decoder

    def select_rows(self, rows: Tensor) -> "ImageFiles":
        return ImageFiles([self.pictures[row] for row in rows.tolist()], self.decoder)

    def identities(self) -> Tensor:
        """Returns a digest for each row, which covers the file's content and the way it is decoded."""
        transform = self.decoder.test_transform
        how = bytes.fromhex(checksum([self.decoder.shape, transform and transform.described]))[:8]
        digests = np.frombuffer(b"".join(picture.digest + how for picture in self.pictures), np.uint8)
        return torch.from_numpy(digests.copy()).view(-1, 24)

    def batches(self, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> Iterator[Tensor]:
        """Yields the images for each tensor of row numbers. With `rng`, they are augmented at their full size."""
        requests: list[Request] = []
        for rows in batches:
            seeds = itertools.repeat(None) if rng is None else draw_seeds(len(rows), rng)
            requests.append([(self.pictures[row], seed) for row, seed in zip(rows.tolist(), seeds, strict=False)])
        return self.decoder.batches(requests)


def in_batches(x: Any, size: int, among: slice = slice(None)) -> Iterator[Tensor]:
    """Yields the rows `among` of the samples `x` in batches of `size`. `x` may be a tensor or `VirtualRows`."""
    rows = x.row_numbers[among] if isinstance(x, VirtualRows) else x[among]
    batches = rows.split(size) if len(rows) else []
    return x.batches(batches) if isinstance(x, VirtualRows) else iter(batches)
