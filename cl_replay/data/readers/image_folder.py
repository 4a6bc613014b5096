"""The images of a folder or a list: decoded once into the cache, or left in their files."""

import json
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
import PIL
import torch
from filelock import FileLock
from numpy.lib import format as npy

from cl_replay.data import storage
from cl_replay.data.decoding import Decoder, Picture, worker_count
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.readers.folder_layout import FolderLayout, files_below, is_image
from cl_replay.data.readers.image_lists import ImageLists, lists_in, named_lists
from cl_replay.data.readers.pictures import as_pixels, is_grey, opened, upright_size
from cl_replay.data.readers.reading import Raw, Reading, Split, choose_splits, listed
from cl_replay.data.transforms import own_generators
from cl_replay.errors import UsageError, require
from cl_replay.files import atomic_file, write_text
from cl_replay.hashing import checksum, sha256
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


def read_images(source: Path, reading: Reading) -> Raw:
    """From a folder or a list."""
    layout, warnings = _layout(source, reading.splits)
    paths = [path for images in layout.splits.values() for path, _ in images]
    pixels, axes, notes = read_files(paths, reading)
    raw, start = Raw([], axes=axes, left_out=layout.left_out, notes=layout.notes + notes, warnings=warnings), 0
    for name, images in layout.splits.items():
        labels, end = np.array([label for _, label in images]), start + len(images)
        x = storage.select(pixels, torch.arange(start, end)) if reading.lazy else pixels[start:end]
        raw.splits.append(Split(name, x, labels, name, name))
        start = end
    return raw


def read_files(paths: list[Path], reading: Reading) -> tuple[Any, str, list[str]]:
    """The pixels, their axes, and any notes."""
    pixels, notes = left_in_files(paths, reading) if reading.lazy else _decoded(paths, reading)
    return pixels, "NHWC" if pixels.ndim == 4 and pixels.shape[1 if reading.lazy else 3] == 3 else "NHW", notes


def read_unlabelled(path: Path, reading: Reading) -> tuple[Any, list[str], list[str]]:
    """An image, or all below a folder, as a model was given them; their names; and any notes."""
    files = files_below(path) if path.is_dir() else [path]
    images = list(filter(is_image, files))
    require(images, f"{path} holds no images")
    pixels: Any
    if reading.lazy:
        pixels, notes = left_in_files(images, reading)
    else:
        mode, size, notes = _canvas([_inspect(path) for path in images], images, reading)
        pixels = storage.allocate(*_array_form(len(images), mode, size))
        for row, file in enumerate(images):
            with opened(file) as image:
                pixels[row] = as_pixels(image, mode, size)
    if others := [file.name for file in files if not is_image(file)]:
        notes.append(f"Left out, as not images: {listed(others)}")
    return pixels, [str(file) for file in images], notes


def left_in_files(paths: list[Path], reading: Reading) -> tuple[ImageFiles, list[str]]:
    """Every file is decoded once, so that a damaged one shows before training."""
    pictures, transform = _in_threads(Picture.at, paths), reading.test_transform
    cached = _cache_file(reading, bool(transform), sha256(picture.digest for picture in pictures))
    if not cached.exists():
        infos = _in_threads(_inspect_whole, paths)
        if damaged := [(path, info) for path, info in zip(paths, infos, strict=True) if isinstance(info, str)]:
            others = listed(f"{path.parent.name}/{path.name}" for path, _ in damaged[1:])
            also = f", and also {others}" * (len(damaged) > 1)
            raise UsageError(f"{damaged[0][1]}. Mend or remove it{also}. A run that has begun needs it as it was")
        canvas = dict(zip(("mode", "size", "notes"), _canvas(infos, paths, reading), strict=True))
        with FileLock(cached.with_suffix(".lock")):  # Another run may be writing the same file.
            write_text(cached, json.dumps(canvas))
    canvas = json.loads(cached.read_bytes())
    require(canvas["mode"] != "I;16", "data.lazy reads 8 bits, and these images need all their 16: unset it")
    decoder = Decoder([1 if canvas["mode"] == "L" else 3, *reversed(canvas["size"])], transform)
    if transform and not reading.like:
        with own_generators():
            decoder.shape = list(transform.on_image(decoder.full_size(pictures[0]), 0, None).shape)
        require(decoder.shape[:-2] in ([1], [3]), f"data.test_transform gives {decoder.shape}, which is no picture")
    x = ImageFiles(pictures, decoder)
    check_samples("data.image_size", x.shape)
    if transform:
        x.try_out(transform, is_random=False)
    return x, canvas["notes"]


def _layout(source: Path, stated: dict[str, Any] | None) -> tuple[FolderLayout | ImageLists, list[str]]:
    if lists := named_lists(source, stated):
        return ImageLists(source if source.is_dir() else source.parent, lists), []
    names = [] if stated else [file.name for file in lists_in(source)]
    try:
        unread = f"The classes are read from folders, not from {listed(names)}. To use lists, set data.splits."
        return FolderLayout(source, stated), [unread] if names else []
    except UsageError:
        if not names:
            raise
    by_stem = {Path(name).stem: source / name for name in names}
    return ImageLists(source, [by_stem[stem] for stem in choose_splits(str(source), list(by_stem))]), []


def _in_threads(function: Callable[[Path], Any], paths: list[Path]) -> list[Any]:
    with ThreadPoolExecutor(max(1, worker_count())) as threads:
        shares = (paths[start : start + 1024] for start in range(0, len(paths), 1024))  # Each future takes room.
        return [found for share in shares for found in threads.map(function, share)]


def _warn_of_size(paths: list[Path], reading: Reading) -> None:
    """From a few files, so that it comes before the long wait."""
    infos = [_inspect(path) for path in paths[:: max(1, len(paths) // 16)]]
    channels = 1 if all(info.is_grey for info in infos) else 3
    size = len(paths) * math.prod(reading.like.shape if reading.like else [channels, *_size(infos, reading)])
    if size > (budget := storage.memory_budget()):
        warn(
            f"decoded, these images take about {size / 2**20:,.0f} MiB, and only {budget / 2**20:,.0f} MiB fit in "
            "memory, so they are copied to disk. With --data.lazy true they stay in their files",
            stacklevel=2,
        )


def _decoded(paths: list[Path], reading: Reading) -> tuple[np.ndarray, list[str]]:
    _warn_of_size(paths, reading)
    files = []
    for path in paths:
        with opened(path):
            files.append(sha256([path]))
    cached = _cache_file(reading, files).with_suffix(".npy")
    with FileLock(cached.with_suffix(".lock")):
        try:
            return _read_cache(cached)
        except (OSError, ValueError, EOFError):  # It is missing or damaged.
            _write_cache(cached, paths, reading)
            return _read_cache(cached)


def _cache_file(reading: Reading, *content: Any) -> Path:
    """The cache may outlast an upgrade or an edit of the readers, so their code is in the name."""
    code = [PIL.__version__, sha256(sorted(Path(__file__).parent.glob("*.py")))]
    return storage.cache_folder() / checksum([code, repr((reading.image_size, reading.like)), content])


def _read_cache(cached: Path) -> tuple[np.ndarray, list[str]]:
    return np.load(cached, mmap_mode="r"), json.loads(cached.with_suffix(".json").read_bytes())


def _write_cache(cached: Path, paths: list[Path], reading: Reading) -> None:
    mode, size, notes = _canvas([_inspect(path) for path in paths], paths, reading)
    shape, dtype = _array_form(len(paths), mode, size)
    check_samples("data.image_size", shape)
    storage.cache_folder(math.prod(shape) * dtype.itemsize)
    with atomic_file(cached) as file:
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for path in paths:
            with opened(path) as image:
                file.write(as_pixels(image, mode, size).tobytes())
    write_text(cached.with_suffix(".json"), json.dumps(notes))


def _canvas(infos: list[ImageInfo], paths: list[Path], reading: Reading) -> tuple[str, tuple[int, int], list[str]]:
    """The mode and size that all images are brought to, and what that changes."""
    if reading.like is None:
        width, height = _size(infos, reading)
        mode = _mode(paths, infos)
    else:
        shape = reading.like.shape
        require(len(shape) == 3 and shape[0] in (1, 3), f"the model takes samples of shape {shape}, not pictures")
        _, height, width = shape
        all_deep = shape[0] == 1 and all(each.is_grey and each.levels is not None for each in infos)
        keeps_bits = all_deep and (reading.like.dtype != "torch.uint8" or _mode(paths, infos) == "I;16")
        mode = "I;16" if keeps_bits else "L" if shape[0] == 1 else "RGB"
    other_sizes = sum(each.size != (width, height) for each in infos)
    counts = {
        f"are scaled and cropped to {width} x {height}": 0 if reading.test_transform else other_sizes,
        "are made grey": sum(not each.is_grey and mode == "L" for each in infos),
        "are cut from 16 bits to 8": sum(each.levels is not None and mode != "I;16" for each in infos),
        "have several frames, of which the first is read": sum(each.has_frames for each in infos),
    }
    return mode, (width, height), [f"{count:,} images {what}." for what, count in counts.items() if count]


def _size(infos: list[ImageInfo], reading: Reading) -> list[int]:
    [(commonest, _)] = Counter(info.size for info in infos).most_common(1)
    shrink = min(1, LONGEST_SIDE / max(commonest))
    return [reading.image_size or max(1, round(length * shrink)) for length in commonest]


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


def _inspect_whole(path: Path) -> ImageInfo | str:
    """Or else why it cannot be decoded."""
    try:
        with opened(path) as image:
            image.draft(None, (1, 1))  # A JPEG is then read to its end, but decoded at an eighth of its size.
            as_pixels(image, "L", None)
        return _inspect(path)
    except UsageError as error:
        return str(error)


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
