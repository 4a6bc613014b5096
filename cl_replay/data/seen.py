"""What a run has trained on and what it has held out, as hashes. An extension keeps each row on its side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.hashing import short_hash
from cl_replay.data import storage

UNSEEN, TRAINED, HELD_OUT = -1, 0, 1
NO_ID = 0


@dataclass
class Seen:
    trained: Tensor = field(default_factory=partial(torch.arange, 0))
    tested: Tensor = field(default_factory=partial(torch.arange, 0))
    trained_ids: Tensor = field(default_factory=partial(torch.arange, 0))
    tested_ids: Tensor = field(default_factory=partial(torch.arange, 0))

    def plus(self, **hashes: Tensor) -> "Seen":
        return Seen(**{name: torch.cat([own, hashes[name]]).unique() for name, own in vars(self).items()})

    def sides(self, samples: Tensor, ids: Tensor) -> Tensor:
        """For hashes of rows and of their ids. A row's id decides. A sample that was on both sides has none."""
        is_trained, is_tested = torch.isin(samples, self.trained), torch.isin(samples, self.tested)
        sides = torch.where(is_trained == is_tested, UNSEEN, is_tested.long())
        sides[torch.isin(ids, self.tested_ids) & (ids != NO_ID)] = HELD_OUT
        sides[torch.isin(ids, self.trained_ids) & (ids != NO_ID)] = TRAINED
        return sides

    def repeats(self, samples: Tensor) -> Tensor:
        """Which of a source's samples were seen before. One that it has several times is a common case."""
        _, places, counts = samples.unique(return_inverse=True, return_counts=True)
        return torch.isin(samples, torch.cat([self.trained, self.tested])) & (counts[places] == 1)

    def id_hashes(self, ids: Any) -> Tensor:
        """An id that is new takes the place of a known one that is the same in lower case."""
        distinct, places = np.unique(np.asarray(ids, object), return_inverse=True)
        exact, lower = (_hashes(each.encode() for each in own) for own in (distinct, map(str.casefold, distinct)))
        known = torch.cat([self.trained_ids, self.tested_ids])
        hashes = exact.where(torch.isin(exact, known) | ~torch.isin(lower, known), lower)
        return hashes.masked_fill(torch.from_numpy(distinct == ""), NO_ID)[places]


def sample_hashes(parts: list[Any], encoding: dict[str, Any] | None) -> Tensor:
    """Of a table's rows, only the first task's inputs count. So a row keeps its hash when the inputs grow."""
    width, *_ = (encoding or {}).get("widths", [None])
    return _hashes(sample_bytes(parts, width))


def sample_bytes(parts: Iterable[Any], width: int | None = None) -> Iterator[bytes]:
    """For each sample of each part, bytes that are equal where the samples' first `width` values are."""
    for part in parts:
        for chunk in storage.chunks(storage.identities(part)):
            yield from map(np.ndarray.tobytes, chunk[:, :width].cpu().numpy())


def _hashes(contents: Iterable[bytes]) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(map(short_hash, contents)), np.int64))
