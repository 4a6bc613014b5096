"""Reads the images of a folder or a list. They are decoded once into the cache, or left in their files."""

import json
import re
import statistics
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from filelock import FileLock

from cl_replay.common.files import atomic_file, write_text
from cl_replay.common.hashing import checksum, sha256
from cl_replay.common.limits import check_samples
from cl_replay.data import storage
from cl_replay.data.decoding import Decoder, Picture, worker_count
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.readers.arrays import as_labels, as_samples
from cl_replay.data.readers.folder_layout import list_folders
from cl_replay.data.readers.image_lists import read_lists
from cl_replay.data.readers.labelled import labelled_source
from cl_replay.data.readers.pictures import as_pixels, is_grey, opened, upright_size
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source
from cl_replay.data.summary import Summary
from cl_replay.data.transforms import isolated_draws
from cl_replay.errors import UsageError, require

LONGEST_SIDE = 224
ENOUGH_LEVELS = 64
"""16-bit images are cut to their upper 8 bits only if a typical one then still spans this many levels."""


class ImageInfo(NamedTuple):
    size: tuple[int, int]
    """The width and the height, once the image is turned upright."""
    is_grey: bool
    levels: float | None
    """For a 16-bit image, how many 8-bit levels lie between its 5th and its 95th percentile."""


class Canvas(NamedTuple):
    """The Pillow mode and the size to which all images are converted."""

    mode: str
    width: int
    height: int

    @property
    def axes(self) -> str:
        return "NHWC" if self.mode == "RGB" else "NHW"


def read_images(reading: Reading, summary: Summary) -> Source:
    """Reads a folder or a list."""
    splits = read_lists(reading.path, reading.stated) or list_folders(reading.path, reading.stated, summary)
    x = read_files([path for path, _ in chain(*splits.values())], reading, summary)
    labels = {name: as_labels(name, np.array([y for _, y in own]), len(own)) for name, own in splits.items()}
    return labelled_source(x, labels, {}, reading, summary)


def read_files(paths: list[Path], reading: Reading, summary: Summary) -> Any:
    """Returns the samples of these files. The cache is keyed by the files' content, and not by their paths."""
    pictures = _in_threads(Picture.at, paths)
    # The cache may outlast an upgrade or an edit of the readers, so their code is part of its key.
    code = PIL.__version__, sha256(sorted(Path(__file__).parent.glob("*.py")))
    settings = reading.image_size, reading.like and [reading.like.raw_shape, reading.like.dtype]
    cached = storage.cache_folder() / checksum([code, settings, sha256(each.digest for each in pictures)])
    with FileLock(cached.with_suffix(".lock")):  # Another run may be writing the same files.
        if not cached.exists():
            write_text(cached, json.dumps(_canvas(paths, reading)))
        canvas = Canvas(*json.loads(cached.read_bytes()))
        summary.axes = canvas.axes
        if reading.lazy:
            return _left_in_files(pictures, canvas, reading)
        pixels = _decoded_once(paths, canvas, cached.with_suffix(".npy"))
    return as_samples({"the images": pixels}, reading.like, summary)


def read_unlabelled(images: list[Path], reading: Reading) -> Any:
    """Returns these files as samples for a trained model. They are not cached."""
    canvas = _canvas(images, reading)
    if reading.lazy:
        return _left_in_files(_in_threads(Picture.at, images), canvas, reading)
    return as_samples({"the images": _decode(images, canvas)}, reading.like, Summary(axes=canvas.axes))


def _left_in_files(pictures: list[Picture], canvas: Canvas, reading: Reading) -> ImageFiles:
    require(canvas.mode != "I;16", "data.lazy reads 8 bits, and these images need all their 16: unset it")
    transform = reading.test_transform
    decoder = Decoder([1 if canvas.mode == "L" else 3, canvas.height, canvas.width], transform)
    if transform and not reading.like:
        with isolated_draws():
            decoder.shape = list(transform.on_image(decoder.full_size(pictures[0]), 0, None).shape)
        require(decoder.shape[:-2] in ([1], [3]), f"data.test_transform gives {decoder.shape}, which is no picture")
    x = ImageFiles(pictures, decoder)
    check_samples("data.image_size", x.shape)
    if transform:
        transform.try_on(x, is_random=False)
    return x


def _decoded_once(paths: list[Path], canvas: Canvas, cached: Path) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):  # It may be missing or damaged.
        return np.load(cached, mmap_mode="r")
    pixels = _decode(paths, canvas)
    storage.cache_folder(pixels.nbytes)
    with atomic_file(cached) as file:
        np.save(file, pixels)
    return np.load(cached, mmap_mode="r")


def _decode(paths: list[Path], canvas: Canvas) -> np.ndarray:
    shape = (len(paths), canvas.height, canvas.width, 3)[: len(canvas.axes)]
    pixels = storage.allocate(shape, np.dtype("<u2" if canvas.mode == "I;16" else "u1"))
    for row, path in enumerate(paths):
        with opened(path) as image:
            pixels[row] = as_pixels(image, canvas.mode, (canvas.width, canvas.height))
    return pixels


def _in_threads(function: Callable[[Path], Any], paths: list[Path]) -> list[Any]:
    with ThreadPool(max(1, worker_count())) as threads:
        return threads.map(function, paths)


def _canvas(paths: list[Path], reading: Reading) -> Canvas:
    """Chooses the mode and the size for these images, or takes them from the trained model."""
    infos = _in_threads(_inspect, paths)
    if damaged := [str(info) for info in infos if isinstance(info, UsageError)]:
        raise UsageError(
            f"{'; '.join(damaged[:8])}. Mend or remove the damaged images ({len(damaged):,} in all). "
            "To resume a run, restore them exactly as they were"
        )
    sizes, are_grey, levels = zip(*infos, strict=True)
    deep = {path: span for path, span in zip(paths, levels, strict=True) if span is not None}
    is_narrow = deep and statistics.median(deep.values()) < ENOUGH_LEVELS
    can_keep_bits = all(are_grey) and len(deep) == len(paths)
    if like := reading.like:
        shape = like.raw_shape
        require(len(shape) == 3 and shape[0] in (1, 3), f"the model takes samples of shape {shape}, not pictures")
        keeps_bits = can_keep_bits and (is_narrow or like.dtype != "torch.uint8")
        return Canvas("RGB" if shape[0] == 3 else "I;16" if keeps_bits else "L", shape[2], shape[1])
    require(
        can_keep_bits or not is_narrow,
        f"16-bit images such as {next(iter(deep), '')} use a narrow range, which 8 bits would lose. All 16 are "
        "read only if every image is 16-bit grey: stretch them to 8 bits, or save the data as an .npz file",
    )
    commonest = statistics.mode(sizes)
    shrink = min(1, LONGEST_SIDE / max(commonest))
    width, height = (reading.image_size or max(1, round(length * shrink)) for length in commonest)
    return Canvas("I;16" if is_narrow else "L" if all(are_grey) else "RGB", width, height)


def _inspect(path: Path) -> ImageInfo | UsageError:
    """Decodes the whole file, so that a damaged one shows before training. Returns the error for such a file."""
    try:
        with opened(path) as image:
            # Pillow opens 16-bit colour as 8-bit, and says so only in how it means to decode the file.
            decoding = str(getattr(image, "tile", ""))
            is_deep = image.mode.startswith("I;16") or re.search(";16[BLN]", decoding)
            size, levels = upright_size(image), None
            image.draft(None, (1, 1))  # A JPEG is then read to its end, but decoded at an eighth of its size.
            if is_deep:
                pixels = np.asarray(image)
                low, high = np.percentile(pixels[..., :3] if pixels.ndim == 3 else pixels, [5, 95])
                levels = (high - low) / (256 if pixels.itemsize == 2 else 1)
            as_pixels(image, "L", None)
            return ImageInfo(size, is_grey(image) and (not is_deep or image.mode.startswith("I")), levels)
    except UsageError as error:
        return error
