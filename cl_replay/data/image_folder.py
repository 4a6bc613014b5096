"""A folder of images for each class, decoded once into the cache."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy
from PIL import ExifTags, Image, ImageOps

from cl_replay.data import storage
from cl_replay.errors import UsageError, require
from cl_replay.files import atomic_file
from cl_replay.limits import check_samples

# The last few may not open. An error is better than leaving a user's photos out in silence.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *(".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".dcm"),
}
TEST_FOLDERS = ("test", "val", "valid", "validation")
LONGEST_SIDE = 224
CACHE_FORMAT = 1


def read_image_folder(root: Path, side: int | None) -> dict[str, np.ndarray]:
    """The arrays of an .npz file: both splits, or `x` and `y` for a single tree."""
    folders = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    test = next((folders[name] for name in TEST_FOLDERS if name in folders), None)
    splits = {"": root}
    if "train" in folders and test:
        splits = {"_train": folders["train"], "_test": test}
    elif "train" in folders and _has_classes(folders["train"]):  # Else it is a class: trains, as in CIFAR-100.
        splits = {"": folders["train"]}
    listed = {split: _list_classes(folder) for split, folder in splits.items()}
    pixels = _decoded([path for images in listed.values() for path, _ in images], side)
    arrays, start = {}, 0
    for split, images in listed.items():
        arrays[f"x{split}"] = pixels[start : start + len(images)]
        arrays[f"y{split}"] = np.array([name for _, name in images])
        start += len(images)
    return arrays


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    # Normalised, because macOS stores accents differently.
    return sorted(paths, key=lambda path: unicodedata.normalize("NFC", path.name))


def _has_classes(folder: Path) -> bool:
    return any(path.is_dir() for path in _visible(folder))


def _images(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if path.is_dir():
            yield from _images(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _list_classes(folder: Path) -> list[tuple[Path, str]]:
    require(_has_classes(folder), f"{folder} needs a folder of images for each class")
    listed = []
    for path in _visible(folder):
        if path.is_dir():
            images = list(_images(path))
            require(images, f"the class folder {path} holds no images")
            listed += [(image, path.name) for image in images]
        else:
            require(path.suffix.lower() not in SUFFIXES, f"{path} has no class: move it into a class's folder")
    return listed


def _decoded(paths: list[Path], side: int | None) -> np.ndarray:
    key = hashlib.sha256(repr((CACHE_FORMAT, side)).encode())
    for path in paths:
        status = path.stat()
        key.update(repr((path.absolute(), status.st_size, status.st_mtime_ns)).encode())
    cached = storage.cache_folder() / f"images-{key.hexdigest()[:16]}.npy"
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            _write_cache(cached, paths, side)
    return np.load(cached, mmap_mode="r")


def _write_cache(cached: Path, paths: list[Path], side: int | None) -> None:
    sizes, greys = zip(*map(_glance, paths), strict=True)
    [(size, _)] = Counter(sizes).most_common(1)
    shrink = min(1, LONGEST_SIDE / max(size))
    width, height = (side, side) if side else (max(1, round(length * shrink)) for length in size)
    mode = "L" if all(greys) else "RGB"
    shape = (len(paths), height, width, *[3] * (mode == "RGB"))
    check_samples("data.image_size", shape)
    storage.cache_folder(int(np.prod(shape)))
    with atomic_file(cached) as file:
        npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for path in paths:
            with _opened(path) as image:
                flat = _opaque(ImageOps.exif_transpose(image)).convert(mode)
            file.write((flat if flat.size == (width, height) else ImageOps.fit(flat, (width, height))).tobytes())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from error


def _glance(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright size, and whether it is grey."""
    with _opened(path) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        grey = image.mode in ("1", "L", "LA") or image.mode.startswith("I")
        if image.mode == "P":
            colours = np.asarray(image.convert("RGBA"))[..., :3]
            grey = bool((colours == colours[..., :1]).all())
        return (image.height, image.width) if sideways else image.size, grey


def _opaque(image: Image.Image) -> Image.Image:
    """Eight bits a channel, with white behind what is transparent."""
    require(image.mode not in ("F", "I"), "its 32-bit pixels have no set range; save the data as an .npz file")
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
