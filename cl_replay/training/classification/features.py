"""A frozen backbone's features, computed once. A pretrained one's are kept on disk, by each sample's content."""

import hashlib
import sys
import uuid
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cl_replay.data import storage
from cl_replay.files import atomic_file
from cl_replay.models.network import Network
from cl_replay.replay.probe import evaluating

CACHE_FORMAT = 1
BATCH = 32
SHARD = 2048
"""Samples in a file of the cache, so that little is lost to an interruption."""


@torch.no_grad()
def features_of(network: Network, parts: list[Tensor], is_shared: bool, shows_progress: bool) -> list[Tensor]:
    """A row for each sample of each of `parts`, on the CPU."""
    samples = [x for part in parts for x in part]
    keys = [hashlib.blake2b(x.cpu().numpy().tobytes(), digest_size=16).digest() for x in samples]
    folder = _folder_of(network, parts[0]) if is_shared else None
    known = _read(folder, set(keys)) if folder else {}
    missing = list({key: row for row, key in enumerate(keys) if key not in known}.values())
    bar = tqdm(
        desc="Features",
        total=len(missing),
        file=sys.stdout,
        disable=not (shows_progress and missing),
        mininterval=0.2 if sys.stdout.isatty() else 60,
    )
    with evaluating(network), bar:
        for start in range(0, len(missing), SHARD):
            rows, found = missing[start : start + SHARD], []
            for first in range(0, len(rows), BATCH):
                x = torch.stack([samples[row].cpu() for row in rows[first : first + BATCH]])
                found.append(network.features(x.to(network.mean.device)).float().cpu())
                bar.update(len(x))
            shard = dict(zip((keys[row] for row in rows), torch.cat(found), strict=True))
            known |= shard
            if folder:
                _write(folder, shard)
    every = torch.stack([known[key] for key in keys]).to(network.mean.dtype)
    return list(every.split([len(part) for part in parts]))


def _folder_of(network: Network, x: Tensor) -> Path:
    """Named by all that decides a sample's features."""
    key = hashlib.sha256(repr((CACHE_FORMAT, x.shape[1:], x.dtype, network.backbone, network.mean.dtype)).encode())
    for tensor in (network.mean, network.std, *network.backbone.state_dict().values()):
        key.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return storage.cache_folder() / f"features-{key.hexdigest()[:16]}"


def _read(folder: Path, wanted: set[bytes]) -> dict[bytes, Tensor]:
    known: dict[bytes, Tensor] = {}
    # The oldest first, so that two runs which both computed a sample agree on it from then on.
    for path in sorted(folder.glob("*.npz"), key=lambda path: (path.stat().st_mtime_ns, path.name)):
        try:
            with np.load(path) as shard:
                keys = [key.tobytes() for key in shard["keys"]]
                if not wanted.isdisjoint(keys):
                    known = dict(zip(keys, torch.from_numpy(shard["features"]), strict=True)) | known
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            continue  # What a damaged file held is computed again.
    return known


def _write(folder: Path, shard: dict[bytes, Tensor]) -> None:
    keys = np.frombuffer(b"".join(shard), np.uint8).reshape(len(shard), -1)
    with atomic_file(folder / f"{uuid.uuid4().hex}.npz") as file:
        np.savez(file, keys=keys, features=torch.stack(list(shard.values())).numpy())
