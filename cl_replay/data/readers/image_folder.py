"""A folder of images for each class, decoded once into the cache."""

import hashlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from filelock import FileLock
from numpy.lib import format as npy

from cl_replay import shared_work
from cl_replay.data import storage
from cl_replay.data.readers.folder_layout import FolderLayout, files_below, is_image
from cl_replay.data.readers.pictures import as_pixels, is_grey, opened, upright_size
from cl_replay.data.readers.reading import Form, Raw, Reading, Split, listed
from cl_replay.errors import require
from cl_replay.files import atomic_file, write_text
from cl_replay.limits import check_samples

LONGEST_SIDE = 224
ENOUGH_LEVELS = 64
"""16-bit images are cut to their upper 8 bits only if a typical one then still spans this many levels."""


class ImageInfo(NamedTuple):
    size: tuple[int, int]
    """When upright."""
    is_grey: bool
    levels: float | None
    """Of a 16-bit image: how many 8-bit levels its pixels span, leaving out the extremes."""
    has_frames: bool


def read_image_folder(root: Path, reading: Reading) -> Raw:
    layout = FolderLayout(root, reading.splits)
    pixels, notes = _decoded([path for images in layout.splits.values() for path, _ in images], reading)
    axes = "NHWC" if pixels.ndim == 4 else "NHW"
    raw, start = Raw([], axes=axes, left_out=layout.left_out, notes=layout.notes + notes), 0
    for name, images in layout.splits.items():
        labels = np.array([label for _, label in images])
        raw.splits.append(Split(name, pixels[start : start + len(images)], labels, name, name))
        start += len(images)
    return raw


def read_unlabelled(path: Path, form: Form) -> tuple[np.ndarray, list[str], list[str]]:
    """An image, or all below a folder, as a model of this `form` was given them; their names; and any notes."""
    files = files_below(path) if path.is_dir() else [path]
    images = list(filter(is_image, files))
    require(images, f"{path} holds no images")
    mode, size, notes = _canvas(images, Reading(like=form))
    pixels = storage.allocate(*_array_form(len(images), mode, size))
    for row, file in enumerate(images):
        with opened(file) as image:
            pixels[row] = as_pixels(image, mode, size)
    if others := [file.name for file in files if not is_image(file)]:
        notes.append(f"Left out, as not images: {listed(others)}")
    return pixels, [str(file) for file in images], notes


def _decoded(paths: list[Path], reading: Reading) -> tuple[np.ndarray, list[str]]:
    files = []
    for path in paths:
        with opened(path):
            files.append(hashlib.sha256(path.read_bytes()).hexdigest())
    key = [PIL.__version__, repr((reading.image_size, reading.like)), files]
    cached = shared_work.file_for(storage.cache_folder(), key).with_suffix(".npy")
    with FileLock(cached.with_suffix(".lock")):
        try:
            return _read_cache(cached)
        except (OSError, ValueError, EOFError):  # It is missing or damaged.
            _write_cache(cached, paths, reading)
            return _read_cache(cached)


def _read_cache(cached: Path) -> tuple[np.ndarray, list[str]]:
    return np.load(cached, mmap_mode="r"), json.loads(cached.with_suffix(".json").read_bytes())


def _write_cache(cached: Path, paths: list[Path], reading: Reading) -> None:
    mode, size, notes = _canvas(paths, reading)
    shape, dtype = _array_form(len(paths), mode, size)
    check_samples("data.image_size", shape)
    storage.cache_folder(math.prod(shape) * dtype.itemsize)
    with atomic_file(cached) as file:
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for path in paths:
            with opened(path) as image:
                file.write(as_pixels(image, mode, size).tobytes())
    write_text(cached.with_suffix(".json"), json.dumps(notes))


def _canvas(paths: list[Path], reading: Reading) -> tuple[str, tuple[int, int], list[str]]:
    """The mode and size that all images are brought to, and what that changes."""
    infos, side = [_inspect(path) for path in paths], reading.image_size
    if reading.like is None:
        [(commonest, _)] = Counter(info.size for info in infos).most_common(1)
        shrink = min(1, LONGEST_SIDE / max(commonest))
        width, height = (side, side) if side else (max(1, round(length * shrink)) for length in commonest)
        mode = _mode(paths, infos)
    else:
        shape = reading.like.shape
        require(len(shape) == 3 and shape[0] in (1, 3), f"the model takes samples of shape {shape}, not pictures")
        _, height, width = shape
        all_deep = shape[0] == 1 and all(each.is_grey and each.levels is not None for each in infos)
        keeps_bits = all_deep and (reading.like.dtype != "torch.uint8" or _mode(paths, infos) == "I;16")
        mode = "I;16" if keeps_bits else "L" if shape[0] == 1 else "RGB"
    counts = {
        f"are scaled and cropped to {width} x {height}": sum(each.size != (width, height) for each in infos),
        "are made grey": sum(not each.is_grey and mode == "L" for each in infos),
        "are cut from 16 bits to 8": sum(each.levels is not None and mode != "I;16" for each in infos),
        "have several frames, of which the first is read": sum(each.has_frames for each in infos),
    }
    return mode, (width, height), [f"{count:,} images {what}." for what, count in counts.items() if count]


def _array_form(count: int, mode: str, size: tuple[int, int]) -> tuple[tuple[int, ...], np.dtype]:
    shape = (count, size[1], size[0], 3) if mode == "RGB" else (count, size[1], size[0])
    return shape, np.dtype("<u2" if mode == "I;16" else "u1")


def _mode(paths: list[Path], infos: list[ImageInfo]) -> str:
    deep = {path: each.levels for path, each in zip(paths, infos, strict=True) if each.levels is not None}
    all_grey = all(each.is_grey for each in infos)
    if not deep or np.median(list(deep.values())) >= ENOUGH_LEVELS:
        return "L" if all_grey else "RGB"
    require(
        all_grey and len(deep) == len(paths),
        f"16-bit images such as {next(iter(deep))} use a narrow range, which 8 bits would lose. All 16 are read "
        "only if every image is 16-bit grey: stretch them to 8 bits, or save the data as an .npz file",
    )
    return "I;16"


def _inspect(path: Path) -> ImageInfo:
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
        return ImageInfo(size, grey, levels, has_frames)
