"""Hashes of the rows that a run has trained on or held out, so that an extension keeps each row on its side."""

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
    """The hashes of the samples, and of the ids, that earlier runs trained on and tested on."""

    trained: Tensor = field(default_factory=partial(torch.arange, 0))
    tested: Tensor = field(default_factory=partial(torch.arange, 0))
    trained_ids: Tensor = field(default_factory=partial(torch.arange, 0))
    tested_ids: Tensor = field(default_factory=partial(torch.arange, 0))

    def plus(self, **hashes: Tensor) -> "Seen":
        return Seen(**{name: torch.cat([own, hashes[name]]).unique() for name, own in vars(self).items()})

    def sides(self, samples: Tensor, ids: Tensor) -> Tensor:
        """Returns TRAINED, HELD_OUT or UNSEEN for each row, given the hashes of the rows and of their ids.

        A known id decides its row's side. A sample that has been on both sides counts as UNSEEN.
        """
        is_trained, is_tested = torch.isin(samples, self.trained), torch.isin(samples, self.tested)
        sides = torch.where(is_trained == is_tested, UNSEEN, is_tested.long())
        sides[torch.isin(ids, self.tested_ids) & (ids != NO_ID)] = HELD_OUT
        sides[torch.isin(ids, self.trained_ids) & (ids != NO_ID)] = TRAINED
        return sides

    def repeats(self, samples: Tensor) -> Tensor:
        """Returns which of these hashes an earlier run has seen.

        A sample that occurs several times among them counts as a common case, and not as a repeat.
        """
        _, places, counts = samples.unique(return_inverse=True, return_counts=True)
        return torch.isin(samples, torch.cat([self.trained, self.tested])) & (counts[places] == 1)

    def id_hashes(self, ids: Any) -> Tensor:
        """Returns a hash of each id. An unknown id whose lower-case form is known gets the hash of that form."""
        distinct, places = np.unique(np.asarray(ids, object), return_inverse=True)
        exact, lower = (_hashes(each.encode() for each in own) for own in (distinct, map(str.casefold, distinct)))
        known = torch.cat([self.trained_ids, self.tested_ids])
        hashes = exact.where(torch.isin(exact, known) | ~torch.isin(lower, known), lower)
        return hashes.masked_fill(torch.from_numpy(distinct == ""), NO_ID)[places]


def sample_hashes(parts: list[Any], encoding: dict[str, Any] | None) -> Tensor:
    """Returns a hash of each sample.

    For a table, only the first task's inputs are hashed, so that a row keeps its hash when inputs are added.
    """
    width, *_ = (encoding or {}).get("widths", [None])
    return _hashes(sample_bytes(parts, width))


def sample_bytes(parts: Iterable[Any], width: int | None = None) -> Iterator[bytes]:
    """Yields the bytes of each sample of each part. With a `width`, only that many values are included."""
    for part in parts:
        for chunk in storage.chunks(storage.identities(part)):
            yield from map(np.ndarray.tobytes, chunk[:, :width].cpu().numpy())


def _hashes(contents: Iterable[bytes]) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(map(short_hash, contents)), np.int64))
