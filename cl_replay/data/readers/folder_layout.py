"""Works out which folders are splits and which are classes, and lists the images in each."""

import os
import unicodedata
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from cl_replay.data.readers.reading import USE_A_DATASET, choose_splits, role_of
from cl_replay.data.summary import Summary
from cl_replay.errors import listed, require

# Pillow may not open the last few formats. An error is still better than leaving a user's photos out in silence.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *(".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".dcm"),
}
NOT_CLASSES = {"images", "imgs", "jpegimages", "annotations", "masks", "labels", "unlabeled", "unlabelled"}
TINY_IMAGENET_LABELS = "val_annotations.txt"
STATE_SPLITS = "set data.splits, such as {train: NAME, test: NAME}, or {train: .} if these folders are the classes"

Labelled = list[tuple[Path, str]]
"""Images with their classes, in the order in which they are read."""


def list_folders(root: Path, stated: list[Any], summary: Summary) -> dict[str, Labelled]:
    """Returns each split's images under the name of its folder. The training split comes first."""
    places = [_stated(root, name) for name in stated] or [(each, "") for each in _split_folders(_unwrapped(root))]
    splits: dict[str, Labelled] = {}
    for folder, inner in places:
        images = _list_annotated(folder) if _is_annotated(folder) else _list_classes(folder, inner, bool(splits))
        splits[name_within(folder / "*" / inner if inner else folder, root)] = images
    require_one_place(splits)
    if unread := _unread([root, *dict(places)], set(dict(chain(*splits.values())))):
        summary.left_out.append(f"{listed(name_within(path, root) for path in unread)} in {root.absolute().name}")
    return splits


def require_one_place(splits: dict[str, Labelled]) -> None:
    """Refuses a file that is in two classes or in two splits. Links and lists can cause that."""
    places: dict[str, str] = {}
    for split, images in splits.items():
        for path, label in images:
            place = f"the class {label} of {split}"
            other = places.setdefault(os.path.realpath(path), place)
            require(
                other == place, f"{path} is one file in {other} and in {place}: check data.splits and any links"
            )


def _stated(root: Path, name: Any) -> tuple[Path, str]:
    """Resolves a name from `data.splits` to the folder that holds the classes' folders.

    For a name such as `*/train`, the second value is the folder to read within each class's folder.
    """
    outer, _, inner = str(name).partition("*")
    folder = root / outer
    require(folder.is_dir(), f"data.splits: there is no folder or list {folder}")
    return folder if inner else _unwrapped(folder), inner.strip("/")


def _split_folders(root: Path) -> list[Path]:
    """Returns the folders of the splits, or the root itself if its folders are the classes."""
    folders = {folder.name: _unwrapped(folder) for folder in subfolders(root)}
    trees = [name for name, folder in folders.items() if _has_classes(folder)]
    with_role = list(filter(role_of, folders))
    if "train" in map(role_of, trees):
        # A test folder that has no classes is passed over only where another one can serve.
        return [folders[name] for name in choose_splits(root, trees if len(trees) > 1 else with_role)]
    # `train` alone may be a class, as in CIFAR-100.
    require(
        not trees and len(with_role) < 2 and NOT_CLASSES.isdisjoint(map(str.lower, folders)),
        f"{root}: {listed(trees or folders)} may not all be classes: {STATE_SPLITS}. "
        f"For a split inside each class's folder, write '*/NAME'. {USE_A_DATASET}",
    )
    return [root]


def _list_classes(folder: Path, inner: str, is_test: bool) -> Labelled:
    loose = _loose_images(folder)
    require(
        not loose, f"{folder}: {listed(x.name for x in loose)} has no class: give it a folder, or set data.splits"
    )
    images: Labelled = []
    for each in subfolders(folder):
        found = _images_below(each / inner)
        require(found or is_test, f"the class folder {each / inner} holds no images")
        images += [(image, each.name) for image in found]
    require(images, f"{folder} needs a folder of images for each class. {USE_A_DATASET}")
    return images


def _list_annotated(folder: Path) -> Labelled:
    rows = map(str.split, (folder / TINY_IMAGENET_LABELS).read_text("utf-8-sig").splitlines())
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    return sorted(((image, classes.get(image.name, "")) for image in _images_below(folder)), key=itemgetter(1))


def _images_below(folder: Path) -> list[Path]:
    return list(filter(is_image, files_below(folder))) if folder.is_dir() else []


def _unread(tops: list[Path], images: set[Path]) -> list[Path]:
    """Returns the folders and files below any of `tops` from which no image was read."""
    above = {folder for image in images for folder in image.parents}
    entered = (folder for folder in above if any(map(folder.is_relative_to, tops)))
    paths = {path for folder in entered for path in _visible(folder) if path.name != TINY_IMAGENET_LABELS}
    return sorted(paths - above - images)


def name_within(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def files_below(folder: Path, entered: set[Path] | None = None) -> list[Path]:
    """Lists all files below a folder. Links are followed, unless they lead above it or to a folder seen before."""
    entered = entered or set(folder.resolve().parents)
    if folder.resolve() in entered:
        return []
    entered.add(folder.resolve())
    return [file for path in _visible(folder) for file in (files_below(path, entered) if path.is_dir() else [path])]


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    # Normalised, because macOS stores accents differently.
    return sorted(paths, key=lambda path: unicodedata.normalize("NFC", path.name))


def subfolders(folder: Path) -> list[Path]:
    return list(filter(Path.is_dir, _visible(folder)))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _loose_images(folder: Path) -> list[Path]:
    return list(filter(is_image, _visible(folder)))


def _is_annotated(folder: Path) -> bool:
    return (folder / TINY_IMAGENET_LABELS).is_file()


def _has_classes(folder: Path) -> bool:
    return _is_annotated(folder) or any(each.name.lower() not in NOT_CLASSES for each in subfolders(folder))


def _unwrapped(folder: Path) -> Path:
    """Descends through folders that hold only one folder of folders, as an unpacked archive often does."""
    match subfolders(folder):
        case [only] if subfolders(only) and not (only.is_symlink() or _loose_images(folder) or _loose_images(only)):
            return _unwrapped(only)
    return folder
