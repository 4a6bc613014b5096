"""Computes a frozen backbone's features once. A pretrained backbone's features are also cached on disk."""

import copy
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from tqdm import trange

from cl_replay.common.files import atomic_file
from cl_replay.common.hashing import checksum, short_hash
from cl_replay.common.seeding import seeded
from cl_replay.data import storage
from cl_replay.data.image_files import ImageFiles, in_batches
from cl_replay.data.seen import sample_bytes
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.models.text import PADDING
from cl_replay.replay.similarity.probe import evaluating

BATCH = 32
SHARD = 1024
"""The number of samples in one file of the cache. It is small, so that an interruption loses little work."""
Places = dict[str, tuple[Any, int]]
"""Maps each sample's hash to its set of samples and its row there. Rows are not copied, since they may be lazy."""


def with_features(stream: TaskStream, network: Network, identity: Any, trainer: Trainer) -> TaskStream:
    """Returns a copy of the stream that also holds the features of all its samples.

    The original is left unchanged, since other models may use it. The cache on disk is used only if `identity`,
    which describes the backbone, is given.
    """
    with seeded(0, "repeatable"):
        pair = stream.train.x[:2]
        if not _gives(network, pair[:1], _compute(network, pair)[:1]):
            return stream  # A sample's features depend on chance, or on the rest of its batch.
    stream = copy.copy(stream)
    store = stream.store = copy.copy(stream.store)
    parts = [stream.train.x, *(test.x for test in stream.test)]
    folder = identity and _folder_of(network, pair, identity)
    is_first = trainer.is_global_zero
    if not is_first:
        trainer.strategy.barrier()  # The first process fills the cache, and the others then read it.
    train, *store.test_features = _features_of(network, parts, folder, is_first and trainer.progress_bar_callback)
    if is_first:
        trainer.strategy.barrier()
    store.train_features = train.to(store.task_ids.device)
    return stream


def check_features(stream: TaskStream, network: Network) -> None:
    features = stream.store.train_features
    require(
        features is None or _gives(network, stream.train.x[-1:], features[-1:]),
        "the backbone has changed since its features were computed: turn model.freeze_backbone off",
    )


def _features_of(network: Network, parts: list[Any], folder: Path | None, shows_progress: Any) -> Sequence[Tensor]:
    """Returns the features of each set of samples in `parts`, on the CPU."""
    keys = [short_hash(sample, 16).hex() for sample in sample_bytes(parts)]
    places = dict(zip(keys, ((part, row) for part in parts for row in range(len(part))), strict=True))
    known = _read(folder, network, places) if folder else {}
    missing = [key for key in places if key not in known]
    if network.takes_tokens:  # Sorting texts by their length saves padding.
        missing.sort(key=lambda key: int((_samples(places, [key]) != PADDING).sum()))
    is_quiet = not (shows_progress and missing)
    for start in trange(0, len(missing), SHARD, desc="Features", file=sys.stdout, disable=is_quiet):
        shard = missing[start : start + SHARD]
        features = _compute(network, _samples(places, shard))
        known.update(zip(shard, features, strict=True))
        if folder:
            with atomic_file(folder / f"{time.time_ns()}-{uuid.uuid4()}.npz") as file:
                np.savez(file, keys=shard, features=features.numpy())
    every = torch.stack([known[key] for key in keys]).to(network.mean.dtype)
    return every.split(list(map(len, parts)))


def _samples(places: Places, keys: list[str]) -> Any:
    """Collects the samples with these hashes. Lazy images are not read yet."""
    rows = [places[key] for key in keys]
    if isinstance(first := rows[0][0], ImageFiles):
        return ImageFiles([part.pictures[row] for part, row in rows], first.decoder)
    return torch.stack([part[row].cpu() for part, row in rows])


@torch.no_grad()
def _compute(network: Network, x: Any) -> Tensor:
    with evaluating(network):
        features = torch.cat([network.features(batch.to(network.mean.device)) for batch in in_batches(x, BATCH)])
    return features.to("cpu", torch.promote_types(features.dtype, torch.float32))  # NumPy has no bfloat16.


def _gives(network: Network, x: Any, features: Tensor) -> bool:
    """Whether the network gives these features now, up to the rounding that a batch's size causes."""
    now = _compute(network, x)
    # A GPU may multiply in TF32, which has the precision of float16.
    rounding = max(torch.finfo(network.mean.dtype).eps, 1e-5 if network.mean.is_cpu else 1e-3)
    return now.shape == features.shape and bool(now.dist(features.cpu()) <= 10 * rounding * now.norm())


def _folder_of(network: Network, x: Tensor, identity: Any) -> Path:
    code = [identity, repr(network.backbone), network.blueprint, torch.__version__, network.mean.device.type]
    weights = [network.mean, network.std, network.backbone.state_dict(), list(network.backbone.buffers())]
    return storage.cache_folder() / f"features-{checksum([code, weights, x[:0]])[:16]}"


def _read(folder: Path, network: Network, places: Places) -> dict[str, Tensor]:
    """Reads the cached features of the samples in `places`.

    The folder's name cannot capture everything that a backbone depends on. So two samples of each file are computed
    again, and the file is ignored if they differ.
    """
    known: dict[str, Tensor] = {}
    # The oldest file comes last and wins, so two runs that both computed a sample agree on it from then on.
    for path in sorted(folder.glob("*.npz"), reverse=True):
        # What a damaged file held is computed again.
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(path) as shard:
            rows = zip(shard["keys"], torch.from_numpy(shard["features"]), strict=True)
            found = {key: row for key, row in rows if key in places}
            tried = list(found)[:: len(found) // 2 + 1]
            if tried and _gives(network, _samples(places, tried), torch.stack([found[key] for key in tried])):
                known |= found
    return known
