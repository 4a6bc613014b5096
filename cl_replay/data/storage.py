"""Allocates room for samples: in memory while they fit, and otherwise in memory-mapped files."""

import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import psutil
import torch
from torch import Tensor

from cl_replay.common.limits import check_samples
from cl_replay.errors import require

CHUNK_VALUES = 2**22
_in_memory: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_processes = ContextVar("processes", default=1)


def data_folder() -> Path:
    return Path(os.environ.get("CL_REPLAY_DATA") or platformdirs.user_cache_dir("cl_replay")).expanduser()


def cache_folder(size: int = 0) -> Path:
    """Returns the cache folder, after checking that its disk has room for `size` more bytes."""
    folder = data_folder() / "cache"
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    require(
        size <= free,
        f"the data needs {size / 2**30:,.1f} GiB in {folder}, which has {free / 2**30:,.1f} GiB free: "
        "set CL_REPLAY_DATA to a larger disk, or leave images in their files with data.lazy",
    )
    return folder


@contextmanager
def shared_by(trainer: Any) -> Iterator[None]:
    """Within this context, memory and cores are divided among the trainer's processes on this machine."""
    token = _processes.set(getattr(trainer, "num_devices", 1))
    try:
        yield
    finally:
        _processes.reset(token)


def processes() -> int:
    return _processes.get()


def memory_budget() -> int:
    """Returns how many bytes of samples to hold in memory.

    That is CL_REPLAY_MEMORY_MB if it is set, and otherwise a quarter of this process's share of the memory.
    """
    megabytes = [psutil.virtual_memory().total >> 20]
    with suppress(OSError, ValueError):  # A container may have no limit.
        megabytes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) >> 20)
    for unit in ("NODE", "CPU", "GPU"):
        megabytes.append(from_environment(f"SLURM_MEM_PER_{unit}") * from_environment(f"SLURM_{unit}S_ON_NODE", 1))
    return from_environment("CL_REPLAY_MEMORY_MB", min(filter(None, megabytes)) // 4 // processes()) << 20


def from_environment(name: str, default: int = 0) -> int:
    given = os.environ.get(name) or str(default)
    require(given.isdecimal(), f"{name} must be a whole number, not {given!r}")
    return int(given)


def allocate(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns an empty array, which is memory-mapped if it would exceed the memory budget."""
    check_samples("the data", shape)
    size = math.prod(shape) * dtype.itemsize
    if not size or size + sum(array.nbytes for array in _in_memory.values()) <= memory_budget():
        array = np.empty(shape, dtype)
        _in_memory[id(array)] = array
        return array
    # The file has no name, so it goes with the last reference to it, even after a kill.
    with tempfile.TemporaryFile(dir=cache_folder(size)) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # Else a full disk would end the process with SIGBUS.
        return np.memmap(file, dtype, "w+", shape=tuple(shape))


def chunk_rows(shape: Sequence[int]) -> int:
    return max(1, CHUNK_VALUES // max(1, math.prod(shape[1:])))


def chunks(x: Any) -> Iterator[Any]:
    """Yields the samples in chunks of a bounded size. There is always at least one chunk, which may be empty."""
    rows = chunk_rows(x.shape)
    return (x[start : start + rows] for start in range(0, max(1, len(x)), rows))


def collect(parts: Iterable[Tensor], count: int) -> Tensor:
    """Does what `torch.cat` does, for `count` samples that may not fit in memory."""
    parts = iter(parts)
    first = next(parts)
    whole = torch.from_numpy(allocate([count, *first.shape[1:]], first[:0].numpy().dtype))
    start = 0
    for part in itertools.chain([first], parts):
        whole[start : start + len(part)] = part
        start += len(part)
    assert start == count
    return whole


def divide(x: Any, sizes: Iterable[int]) -> list[Any]:
    """Splits the samples into parts of these sizes, without copying them."""
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [select(x, torch.arange(start, end)) if is_lazy(x) else x[start:end] for start, end in bounds]


def join(parts: Sequence[Any]) -> Tensor:
    """Concatenates samples. If they are the consecutive parts of one tensor, that tensor is returned uncopied."""
    whole, sizes = getattr(parts[0], "_base", None), list(map(len, parts))
    if whole is not None and len(whole) == sum(sizes) and all(map(Tensor.is_set_to, whole.split(sizes), parts)):
        return whole
    return collect(itertools.chain(*map(chunks, parts)), sum(sizes))


def is_lazy(x: Any) -> bool:
    """Whether these samples are `ImageFiles`, which must not all be decoded at once."""
    return hasattr(x, "decoder")


def identities(x: Any) -> Tensor:
    """Returns rows to compare or hash in place of the samples. For lazy images these are digests of the files."""
    return x.identities() if is_lazy(x) else x


def select(x: Any, rows: Tensor) -> Any:
    if is_lazy(x):
        return x.select_rows(rows)
    return collect((x[part] for part in rows.split(chunk_rows(x.shape))), len(rows))
