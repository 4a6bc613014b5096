"""Samples and labels from NumPy's files, in the forms that people save them. Nothing is unpickled."""

import math
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from cl_replay.data import storage
from cl_replay.errors import UsageError, require
from cl_replay.limits import check_samples


def read_npz(path: Path, wanted: tuple[str, ...]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The wanted arrays, by their names in lower case, and the names of all."""
    require(zipfile.is_zipfile(path), f"{path} is not a whole .npz file")
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            names = [member.filename.removesuffix(".npy") for member in archive.infolist()]
            for name, member in zip(names, archive.infolist(), strict=True):
                if name.lower() in wanted:
                    require(name.lower() not in arrays, f"{path} holds {name.lower()} twice")
                    with archive.open(member) as file:
                        arrays[name.lower()] = _read_array(f"{path}: {name}", file, member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    return arrays, names


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _read_array(str(path), file, path.stat().st_size)


def _read_array(where: str, file: IO[bytes], size: int) -> np.ndarray:
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
    except ValueError as error:
        raise UsageError(f"{where} is not a NumPy array: {error}") from error
    require(
        not dtype.hasobject, f"{where} holds Python objects, which are never unpickled: save numbers or strings"
    )
    check_samples(where, shape)
    require(math.prod(shape) * dtype.itemsize <= size - file.tell(), f"{where} is cut short of shape {shape}")
    array = storage.allocate(shape, dtype)
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), 2**24):
        raw[start : start + 2**24] = np.frombuffer(file.read(min(2**24, len(raw) - start)), np.uint8)
    return array.reshape(shape, order="C") if not column_major else array.reshape(shape[::-1]).T


def as_samples(named: dict[str, np.ndarray], bytes_if_exact: bool = True) -> list[Tensor]:
    """Feature vectors as they are and images with channels first, all in uint8 or all in float32.

    Images that are exactly bytes, or bytes over 255, become uint8, so that how they were saved makes no difference.
    """
    arrays = [_channels_first(where, x) for where, x in named.items()]
    scale = None
    if bytes_if_exact and all(x.ndim == 4 for x in arrays):
        factors = [_byte_factor(x) for x in arrays]
        scale = factors if all(factors) else None

    def convert(where: str, part: np.ndarray, factor: int | None) -> Tensor:
        if factor:
            return torch.from_numpy(
                np.array(part if part.dtype == np.uint8 else np.rint(part * float(factor)), np.uint8)
            )
        with np.errstate(over="ignore"):
            values = torch.from_numpy(part.astype(np.float32))
        require(values.isfinite().all(), f"{where} holds NaN or infinity")
        return values

    return [
        storage.collect((convert(where, part, factor) for part in _parts(x)), len(x))
        for where, x, factor in zip(named, arrays, scale or [None] * len(arrays), strict=True)
    ]


def as_labels(where: str, y: np.ndarray, count: int) -> np.ndarray:
    require(y.shape in ((count,), (count, 1)), f"{where} needs {count} labels, one a sample, not shape {y.shape}")
    y = y.reshape(count)
    if y.dtype.kind in "SU":
        distinct, inverse = np.unique(y, return_inverse=True)
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in distinct.tolist()]
        names = [unicodedata.normalize("NFC", text) for text in texts]
        # "10" comes after "9", as 10 does.
        numbers = all(name.isdecimal() and len(name) < 18 and name == str(int(name)) for name in names)
        return np.array(names).astype(np.int64 if numbers else str)[inverse]
    whole = y.dtype.kind in "biu" or (y.dtype.kind == "f" and np.isfinite(y).all() and (y % 1 == 0).all())
    require(whole, f"{where} must hold whole numbers or strings")
    return y.astype(np.int64)


def _channels_first(where: str, x: np.ndarray) -> np.ndarray:
    require(x.dtype.kind in "buif", f"{where} must hold numbers, not {x.dtype}")
    require(2 <= x.ndim <= 4 and x.size, f"{where} must hold images or feature vectors, not shape {x.shape}")
    if x.ndim < 4:
        return x[:, None] if x.ndim == 3 else x
    first, last = x.shape[1] <= 4, x.shape[3] <= 4
    require(first != last, f"{where}: cannot tell which axis of {x.shape} holds the channels (1 to 4)")
    return x.transpose(0, 3, 1, 2) if last else x


def _parts(x: np.ndarray) -> Iterator[np.ndarray]:
    rows = storage.chunk_rows(x.shape)
    return (x[start : start + rows] for start in range(0, len(x), rows))


def _byte_factor(x: np.ndarray) -> int | None:
    """What turns the values into whole numbers from 0 to 255, if anything does."""
    if x.dtype == np.uint8:
        return 1
    tolerance = 0.07 if x.dtype == np.float16 else 1e-4

    def fits(part: np.ndarray, factor: int) -> bool:
        values = part.astype(np.float64) * factor
        return values.min() >= 0 and values.max() <= 255 and np.abs(values - np.rint(values)).max() <= tolerance

    factors = (255, 1) if x.dtype.kind in "fb" else (1,)
    return next((factor for factor in factors if all(fits(part, factor) for part in _parts(x))), None)
