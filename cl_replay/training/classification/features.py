"""A frozen backbone's features, computed once. A pretrained one's are kept on disk, by each sample's content."""

import copy
import sys
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from tqdm import tqdm

from cl_replay.data import storage
from cl_replay.data.image_files import ImageFiles, in_batches
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.files import atomic_file
from cl_replay.hashing import checksum, short_hash
from cl_replay.models.network import Network
from cl_replay.models.text import PADDING
from cl_replay.replay.probe import evaluating
from cl_replay.seeding import seeded

BATCH = 32
SHARD = 2048
"""Samples in a file of the cache, so that little is lost to an interruption."""


class _Samples:
    """Samples by a hash of their content. Only their places are kept, since a permuted stream holds no rows."""

    def __init__(self, parts: list[Tensor]) -> None:
        self.keys = [
            short_hash(x.tobytes(), 16)
            for part in parts
            for chunk in storage.chunks(storage.identities(part))
            for x in chunk.cpu().numpy()
        ]
        self.places = dict(zip(self.keys, ((part, row) for part in parts for row in range(len(part))), strict=True))

    def sample(self, key: bytes) -> Tensor:
        part, row = self.places[key]
        return part[row]

    def batches(self, keys: list[bytes]) -> Iterator[Tensor]:
        places: list[tuple[Any, int]] = [self.places[key] for key in keys]
        if isinstance(first := places[0][0], ImageFiles):
            return in_batches(ImageFiles([part.pictures[row] for part, row in places], first.decoder), BATCH)
        shares = (places[start : start + BATCH] for start in range(0, len(places), BATCH))
        return (torch.stack([part[row].cpu() for part, row in share]) for share in shares)


def with_features(stream: TaskStream, network: Network, identity: Any, trainer: Trainer) -> TaskStream:
    """A copy of the stream, which other models may use too, with the features that `trainer` needs."""
    if not is_repeatable(network, stream.train.x[:2]):
        return stream
    stream, trains = copy.copy(stream), trainer.state.fn == "fit"
    parts = [stream.train.x if trains else stream.train.x[:0], *(test.x for test in stream.test)]
    shows_progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
    # The first process fills the cache, and the others read it.
    for is_first in (True, False):
        if trainer.is_global_zero == is_first:
            train, *stream.test_features = features_of(network, parts, identity, shows_progress)
        trainer.strategy.barrier()
    stream.train_features = train.to(stream.task_ids.device) if trains else None
    return stream


def check_features(stream: TaskStream, network: Network) -> None:
    require(
        stream.train_features is None or gives(network, stream.train.x[-1:], stream.train_features[-1:]),
        "the backbone has changed since its features were computed: turn model.freeze_backbone off",
    )


@torch.no_grad()
def features_of(network: Network, parts: list[Tensor], identity: Any, shows_progress: bool) -> list[Tensor]:
    """A row for each sample of each of `parts`, on the CPU. With the backbone's `identity`, the cache is used."""
    samples = _Samples(parts)
    folder = None if identity is None else _folder_of(network, parts[0], identity)
    known = _read(folder, network, samples) if folder else {}
    missing = [key for key in samples.places if key not in known]
    if network.takes_tokens:  # Texts of one length need no padding.
        missing.sort(key=lambda key: int((samples.sample(key) != PADDING).sum()))
    bar = tqdm(
        desc="Features",
        total=len(missing),
        file=sys.stdout,
        disable=not (shows_progress and missing),
        mininterval=0.2 if sys.stdout.isatty() else 60,
    )
    with bar:
        for start in range(0, len(missing), SHARD):
            wanted, found = missing[start : start + SHARD], []
            for x in samples.batches(wanted):
                found.append(_compute(network, x))
                bar.update(len(found[-1]))
            shard = dict(zip(wanted, torch.cat(found), strict=True))
            known |= shard
            if folder:
                _write(folder, shard)
    every = torch.stack([known[key] for key in samples.keys]).to(network.mean.dtype)
    return list(every.split([len(part) for part in parts]))


def gives(network: Network, x: Tensor, features: Tensor) -> bool:
    """Whether the network gives these features now, up to the rounding that a batch's size causes."""
    now = _compute(network, x)
    # A GPU may multiply in TF32, which has the precision of float16.
    rounding = max(torch.finfo(network.mean.dtype).eps, 1e-5 if network.mean.is_cpu else 1e-3)
    return now.shape == features.shape and bool((now - features.cpu()).norm() <= 10 * rounding * now.norm())


def is_repeatable(network: Network, x: Tensor) -> bool:
    """Whether a sample's features depend neither on chance nor on the rest of its batch."""
    with seeded(0, "repeatable"):
        return gives(network, x[:1], _compute(network, x)[:1])


@torch.no_grad()
def _compute(network: Network, x: Tensor) -> Tensor:
    with evaluating(network):
        features = network.features(x.to(network.mean.device)).cpu()
    return features.to(torch.promote_types(features.dtype, torch.float32))  # NumPy has no bfloat16.


def _folder_of(network: Network, x: Tensor, identity: Any) -> Path:
    backbone = network.backbone
    code = [identity, repr(backbone), network.blueprint, torch.__version__]
    weights = [network.mean, network.std, backbone.state_dict(), list(backbone.buffers())]
    return storage.cache_folder() / f"features-{checksum([code, weights, x[:0], network.mean.device.type])[:16]}"


def _read(folder: Path, network: Network, samples: _Samples) -> dict[bytes, Tensor]:
    """No name can hold all that a backbone reads, so two samples of each file are computed again."""
    known: dict[bytes, Tensor] = {}
    # The oldest first, so that two runs which both computed a sample agree on it from then on.
    for path in sorted(folder.glob("*.npz"), key=lambda path: (path.stat().st_mtime_ns, path.name)):
        try:
            with np.load(path) as shard:
                rows = {key: row for row, key in enumerate(map(bytes, shard["keys"])) if key in samples.places}
                if not rows:
                    continue
                found = dict(zip(rows, torch.from_numpy(shard["features"][list(rows.values())]), strict=True))
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            continue  # What a damaged file held is computed again.
        tried = list(found)[:: len(found) // 2 + 1]
        if gives(network, next(samples.batches(tried)), torch.stack([found[key] for key in tried])):
            known = found | known
    return known


def _write(folder: Path, shard: dict[bytes, Tensor]) -> None:
    keys = np.frombuffer(b"".join(shard), np.uint8).reshape(len(shard), -1)
    with atomic_file(folder / f"{uuid.uuid4().hex}.npz") as file:
        np.savez(file, keys=keys, features=torch.stack(list(shard.values())).numpy())
