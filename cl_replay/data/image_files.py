"""Samples that stay in their files."""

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
    """The rows are these pictures, as they are tested."""

    def __init__(self, pictures: Sequence[Picture], decoder: Decoder) -> None:
        super().__init__([len(pictures), *decoder.shape], torch.uint8)
        self.pictures, self.decoder = pictures, decoder

    def select_rows(self, rows: Tensor) -> "ImageFiles":
        return ImageFiles([self.pictures[row] for row in rows.tolist()], self.decoder)

    def identities(self) -> Tensor:
        """For each row, a digest of its file and of how that is decoded."""
        transform = self.decoder.test_transform
        how = bytes.fromhex(checksum([self.decoder.shape, transform and transform.described]))[:8]
        digests = np.frombuffer(b"".join(picture.digest + how for picture in self.pictures), np.uint8)
        return torch.from_numpy(digests.copy()).view(-1, 24)

    def batches(self, batches: Sequence[Tensor], rng: torch.Generator | None = None) -> Iterator[Tensor]:
        """With `rng`, the full-size pictures get the decoder's augmentation."""
        requests: list[Request] = []
        for rows in batches:
            seeds = itertools.repeat(None) if rng is None else draw_seeds(len(rows), rng)
            requests.append([(self.pictures[row], seed) for row, seed in zip(rows.tolist(), seeds, strict=False)])
        return self.decoder.batches(requests)


def in_batches(x: Any, size: int, among: slice = slice(None)) -> Iterator[Tensor]:
    """Gives the rows `among` of any samples, so many at a time."""
    rows = x.row_numbers[among] if isinstance(x, VirtualRows) else x[among]
    batches = rows.split(size) if len(rows) else []
    return x.batches(batches) if isinstance(x, VirtualRows) else iter(batches)
