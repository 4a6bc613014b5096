"""The images of a folder or a list: decoded once into the cache, or left in their files."""

import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
import PIL
from filelock import FileLock

from cl_replay.common.files import atomic_file, write_text
from cl_replay.common.hashing import checksum, sha256
from cl_replay.common.limits import check_samples
from cl_replay.data import storage
from cl_replay.data.decoding import Decoder, Picture, worker_count
from cl_replay.data.image_files import ImageFiles
from cl_replay.data.readers.folder_layout import FolderLayout, files_below, is_image
from cl_replay.data.readers.image_lists import ImageLists, lists_in, named_lists
from cl_replay.data.readers.pictures import as_pixels, is_grey, opened, upright_size
from cl_replay.data.readers.reading import Raw, Reading, Split, choose_splits, listed
from cl_replay.data.transforms import own_generators
from cl_replay.errors import UsageError, require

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


class Canvas(NamedTuple):
    """What all images are brought to. `notes` say what that changes."""

    mode: str
    width: int
    height: int
    notes: list[str]


def read_images(source: Path, reading: Reading) -> Raw:
    """Reads a folder or a list."""
    layout, warnings = _layout(source, reading.stated)
    pixels, axes, notes = read_files([path for images in layout.splits.values() for path, _ in images], reading)
    parts = storage.divide(pixels, list(map(len, layout.splits.values())))
    splits = [
        Split(name, x, np.array([label for _, label in images]), name, name)
        for (name, images), x in zip(layout.splits.items(), parts, strict=True)
    ]
    return Raw(splits, axes=axes, left_out=layout.left_out, notes=layout.notes + notes, warnings=warnings)


def read_files(paths: list[Path], reading: Reading) -> tuple[Any, str, list[str]]:
    """Returns the pixels, their axes, and any notes. The cache knows the files by their content."""
    pictures = _in_threads(Picture.at, paths)
    # The cache may outlast an upgrade or an edit of the readers, so their code is in the name.
    code = PIL.__version__, sha256(sorted(Path(__file__).parent.glob("*.py")))
    settings = reading.image_size, reading.like, bool(reading.test_transform)
    cached = storage.cache_folder() / checksum([code, settings, sha256(each.digest for each in pictures)])
    with FileLock(cached.with_suffix(".lock")):  # Another run may be writing the same files.
        if not cached.exists():
            write_text(cached, json.dumps(_canvas(paths, reading)))
        canvas = Canvas(*json.loads(cached.read_bytes()))
        if reading.lazy:
            x = _left_in_files(pictures, canvas, reading)
            return x, "NHWC" if x.shape[1] == 3 else "NHW", canvas.notes
        pixels = _decoded_once(paths, canvas, cached.with_suffix(".npy"))
    return pixels, "NHWC" if canvas.mode == "RGB" else "NHW", canvas.notes


def read_unlabelled(path: Path, reading: Reading) -> tuple[Any, list[str], list[str]]:
    """Reads an image, or all below a folder, as a model was given them. Returns their names and any notes too."""
    files = files_below(path) if path.is_dir() else [path]
    images = list(filter(is_image, files))
    require(images, f"{path} holds no images")
    canvas = _canvas(images, reading)
    x = (
        _left_in_files(_in_threads(Picture.at, images), canvas, reading)
        if reading.lazy
        else _decode(images, canvas)
    )
    if others := [file.name for file in files if not is_image(file)]:
        canvas.notes.append(f"Left out, as not images: {listed(others)}")
    return x, list(map(str, images)), canvas.notes


def _left_in_files(pictures: list[Picture], canvas: Canvas, reading: Reading) -> ImageFiles:
    require(canvas.mode != "I;16", "data.lazy reads 8 bits, and these images need all their 16: unset it")
    transform = reading.test_transform
    decoder = Decoder([1 if canvas.mode == "L" else 3, canvas.height, canvas.width], transform)
    if transform and not reading.like:
        with own_generators():
            decoder.shape = list(transform.on_image(decoder.full_size(pictures[0]), 0, None).shape)
        require(decoder.shape[:-2] in ([1], [3]), f"data.test_transform gives {decoder.shape}, which is no picture")
    x = ImageFiles(pictures, decoder)
    check_samples("data.image_size", x.shape)
    if transform:
        x.try_out(transform, is_random=False)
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
    shape = [len(paths), canvas.height, canvas.width]
    if canvas.mode == "RGB":
        shape.append(3)
    check_samples("data.image_size", shape)
    pixels = storage.allocate(shape, np.dtype("<u2" if canvas.mode == "I;16" else "u1"))
    if isinstance(pixels, np.memmap):
        warn(
            f"decoded, these images take {pixels.nbytes / 2**20:,.0f} MiB, which do not fit in memory, so they are "
            "copied to disk. With --data.lazy true they stay in their files",
            stacklevel=2,
        )
    for row, path in enumerate(paths):
        with opened(path) as image:
            pixels[row] = as_pixels(image, canvas.mode, (canvas.width, canvas.height))
    return pixels


def _layout(source: Path, stated: list[Any]) -> tuple[FolderLayout | ImageLists, list[str]]:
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


def _canvas(paths: list[Path], reading: Reading) -> Canvas:
    infos = _in_threads(_inspect, paths)
    if damaged := [(path, info) for path, info in zip(paths, infos, strict=True) if isinstance(info, UsageError)]:
        names = listed(f"{path.parent.name}/{path.name}" for path, _ in damaged)
        raise UsageError(f"{damaged[0][1]}. Mend or remove {names}. A run that has begun needs each as it was")
    if reading.like is None:
        [(commonest, _)] = Counter(info.size for info in infos).most_common(1)
        shrink = min(1, LONGEST_SIDE / max(commonest))
        width, height = (reading.image_size or max(1, round(length * shrink)) for length in commonest)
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
    return Canvas(mode, width, height, [f"{count:,} images {what}." for what, count in counts.items() if count])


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


def _inspect(path: Path) -> ImageInfo | UsageError:
    """Decodes the whole file, so that a damaged one shows before training. Returns the error for such a file."""
    try:
        with opened(path) as image:
            # Pillow opens 16-bit colour as 8-bit, and says so only in how it means to decode the file.
            decoding = str(getattr(image, "tile", ""))
            is_deep = image.mode.startswith("I;16") or any(f";16{order}" in decoding for order in "BLN")
            has_frames = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO: a camera's preview.
            size, levels = upright_size(image), None
            image.draft(None, (1, 1))  # A JPEG is then read to its end, but decoded at an eighth of its size.
            if is_deep:
                pixels = np.asarray(image)
                low, high = np.percentile(pixels[..., :3] if pixels.ndim == 3 else pixels, [5, 95])
                levels = (high - low) / (256 if pixels.itemsize == 2 else 1)
            as_pixels(image, "L", None)
            return ImageInfo(
                size, is_grey(image) and (not is_deep or image.mode.startswith("I")), levels, has_frames
            )
    except UsageError as error:
        return error
