"""A folder of images for each class, decoded once into the cache."""

import hashlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy

from cl_replay.data import storage
from cl_replay.data.folder_layout import FolderLayout
from cl_replay.data.pictures import as_pixels, is_grey, opened, upright_size
from cl_replay.data.reading import Raw, Reading, Split
from cl_replay.errors import require
from cl_replay.files import atomic_file, write_text
from cl_replay.limits import check_samples

LONGEST_SIDE = 224
CACHE_FORMAT = 2
ENOUGH_LEVELS = 64
"""16-bit images are cut to their upper 8 bits only if a typical one then still spans this many levels."""


class Glance(NamedTuple):
    size: tuple[int, int]
    """When upright."""
    is_grey: bool
    levels: float | None
    """Of a 16-bit image: how many 8-bit levels its pixels span, leaving out the extremes."""
    has_frames: bool


def read_image_folder(root: Path, reading: Reading) -> Raw:
    layout = FolderLayout(root, reading.splits)
    pixels, notes = _decoded([path for images in layout.splits.values() for path, _ in images], reading.image_size)
    axes = "NHWC" if pixels.ndim == 4 else "NHW"
    raw, start = Raw([], axes=axes, left_out=layout.left_out, notes=layout.notes + notes), 0
    for name, images in layout.splits.items():
        labels = np.array([label for _, label in images])
        raw.splits.append(Split(name, pixels[start : start + len(images)], labels, name, name))
        start += len(images)
    return raw


def _decoded(paths: list[Path], side: int | None) -> tuple[np.ndarray, list[str]]:
    key = hashlib.sha256(repr((CACHE_FORMAT, side)).encode())
    for path in paths:
        status = path.stat()
        # The change time too, since a copy or an archive can set the modification time back.
        key.update(repr((path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    cached = storage.cache_folder() / f"images-{key.hexdigest()[:16]}.npy"
    with FileLock(cached.with_suffix(".lock")):
        try:
            return _read_cache(cached)
        except (OSError, ValueError, EOFError):  # It is missing or damaged.
            _write_cache(cached, paths, side)
            return _read_cache(cached)


def _read_cache(cached: Path) -> tuple[np.ndarray, list[str]]:
    return np.load(cached, mmap_mode="r"), json.loads(cached.with_suffix(".json").read_bytes())


def _write_cache(cached: Path, paths: list[Path], side: int | None) -> None:
    glances = [_glance(path) for path in paths]
    [(commonest, _)] = Counter(glance.size for glance in glances).most_common(1)
    shrink = min(1, LONGEST_SIDE / max(commonest))
    width, height = (side, side) if side else (max(1, round(length * shrink)) for length in commonest)
    mode = _mode(paths, glances)
    shape = (len(paths), height, width, 3) if mode == "RGB" else (len(paths), height, width)
    dtype = np.dtype("<u2" if mode == "I;16" else "u1")
    check_samples("data.image_size", shape)
    storage.cache_folder(math.prod(shape) * dtype.itemsize)
    with atomic_file(cached) as file:
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for path in paths:
            with opened(path) as image:
                file.write(as_pixels(image, mode, (width, height)).tobytes())
    counts = {
        f"are scaled and cropped to {width} x {height}": sum(each.size != (width, height) for each in glances),
        "are cut from 16 bits to 8": sum(each.levels is not None and mode != "I;16" for each in glances),
        "have several frames, of which the first is read": sum(each.has_frames for each in glances),
    }
    notes = [f"{count:,} images {what}." for what, count in counts.items() if count]
    write_text(cached.with_suffix(".json"), json.dumps(notes))


def _mode(paths: list[Path], glances: list[Glance]) -> str:
    deep = {path: each.levels for path, each in zip(paths, glances, strict=True) if each.levels is not None}
    all_grey = all(each.is_grey for each in glances)
    if not deep or np.median(list(deep.values())) >= ENOUGH_LEVELS:
        return "L" if all_grey else "RGB"
    require(
        all_grey and len(deep) == len(paths),
        f"16-bit images such as {next(iter(deep))} use a narrow range, which 8 bits would lose. All 16 are read "
        "only if every image is 16-bit grey: stretch them to 8 bits, or save the data as an .npz file",
    )
    return "I;16"


def _glance(path: Path) -> Glance:
    with opened(path) as image:
        # Pillow opens 16-bit colour as 8-bit, and says so only in how it means to decode the file.
        decoding = str(getattr(image, "tile", ""))
        is_deep = image.mode.startswith("I;16") or any(f";16{order}" in decoding for order in "BLN")
        has_frames = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO: a camera's preview.
        size, levels = upright_size(image), None
        if is_deep:
            pixels = np.asarray(image)
            low, high = np.percentile(pixels[..., :3] if pixels.ndim == 3 else pixels, [5, 95])
            levels = (high - low) / (256 if pixels.itemsize == 2 else 1)
        grey = is_grey(image) and (not is_deep or image.mode.startswith("I"))
        return Glance(size, grey, levels, has_frames)
