"""Which folders are splits and which are classes, and the images in each."""

import os
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from cl_replay.data.readers.reading import ROLE_WORDS, USE_A_DATASET, choose_splits, role_of
from cl_replay.data.summary import Summary
from cl_replay.errors import listed, require

# The last few may not open. An error is better than leaving a user's photos out in silence.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *(".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".dcm"),
}
NOT_CLASSES = {"images", "imgs", "jpegimages", "annotations", "masks", "labels", "unlabeled", "unlabelled"}
TINY_IMAGENET_LABELS = "val_annotations.txt"
STATE_SPLITS = "set data.splits, such as {train: NAME, test: NAME}, or {train: .} if these folders are the classes"

Labelled = dict[Path, str]
"""Images with their classes, in the order in which they are read."""


def list_folders(root: Path, stated: list[Any], summary: Summary) -> dict[str, Labelled]:
    """Returns each split by the name of its folder, the training split first."""
    places = [_stated(root, name) for name in stated] or [(each, "") for each in _split_folders(_unwrapped(root))]
    splits: dict[str, Labelled] = {}
    seen: dict[str, Path] = {}
    for folder, inner in places:
        if _is_annotated(folder):
            images = _list_annotated(folder, seen)
        else:
            images = _list_classes(folder, inner, seen, summary, is_test=bool(splits))
        splits[name_within(folder / "*" / inner if inner else folder, root)] = images
    if unread := _unread([root, *dict(places)], set().union(*splits.values())):
        summary.left_out.append(f"{listed(name_within(path, root) for path in unread)} in {root.absolute().name}")
    return splits


def _stated(root: Path, name: Any) -> tuple[Path, str]:
    """Returns a split's folder of classes, and for a name such as `*/train` the folder within each class's."""
    outer, _, inner = str(name).partition("*")
    folder = root / outer
    require(folder.is_dir(), f"data.splits: there is no folder or list {folder}")
    return folder if inner else _unwrapped(folder), inner.strip("/")


def _split_folders(root: Path) -> list[Path]:
    folders = {folder.name: _unwrapped(folder) for folder in subfolders(root)}
    trees = [name for name, folder in folders.items() if _is_labelled(folder)]
    if "train" in map(role_of, trees):
        chosen = choose_splits(str(root), trees)
        unlabelled = [name for name in folders if name not in trees and role_of(name) in ("test", "validation")]
        require(
            len(chosen) == 2 or not unlabelled,
            f"{root}: {listed(unlabelled)} has no folder for each class, so it cannot be the test set. To test "
            "on a part of the training set, set data.splits to {train: NAME}",
        )
        return [folders[name] for name in chosen]
    # `train` alone may be a class, as in CIFAR-100.
    names = [name.lower() for name in folders]
    is_paired = len(folders) < 4 and len(list(filter(role_of, folders))) > 1
    require(
        NOT_CLASSES.isdisjoint(names) and len(ROLE_WORDS.intersection(names)) < 2 and not is_paired,
        f"{root}: {listed(folders)} may not all be classes: {STATE_SPLITS}. {USE_A_DATASET}",
    )
    inner = Counter(each.name for name in trees for each in subfolders(folders[name]))
    nested = [name for name in trees if not _loose_images(folders[name])]
    require(
        len(inner.keys() & folders) < 2
        and (not nested or (2 * len(nested) < len(folders) and max(inner.values()) == 1)),
        f"{root}: the folders in {listed(nested or trees)} may be the classes, or parts of one: "
        f"{STATE_SPLITS}; '*/NAME' names one folder within each class's",
    )
    return [root]


def _list_classes(folder: Path, inner: str, seen: dict[str, Path], summary: Summary, is_test: bool) -> Labelled:
    loose = _loose_images(folder)
    require(not loose, f"{folder}: {listed(x.name for x in loose)} has no class: give each class a folder")
    images: Labelled = {}
    for each in subfolders(folder):
        found = _new_images(each / inner, seen) if (each / inner).is_dir() else []
        require(found or is_test, f"the class folder {each / inner} holds no images")
        images |= dict.fromkeys(found, each.name)
    require(images, f"{folder} needs a folder of images for each class. {USE_A_DATASET}")
    if deeper := [image.parent.name for image, name in images.items() if image.parent != folder / name / inner]:
        summary.notes.append(
            f"{len(deeper):,} images in subfolders ({listed(dict.fromkeys(deeper), 4)}) "
            "count for the class above them."
        )
    return images


def _list_annotated(folder: Path, seen: dict[str, Path]) -> Labelled:
    rows = map(str.split, (folder / TINY_IMAGENET_LABELS).read_text("utf-8-sig").splitlines())
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    images = _new_images(folder, seen)
    unknown = [image.name for image in images if image.name not in classes]
    require(not unknown, f"{folder / TINY_IMAGENET_LABELS} gives no class for {listed(unknown)}")
    return {image: classes[image.name] for image in sorted(images, key=lambda image: classes[image.name])}


def _new_images(folder: Path, seen: dict[str, Path]) -> list[Path]:
    """Lists each image below a class's folder once, however many links lead to it.

    `seen` has the images of earlier classes and splits by their real paths, and gains these.
    """
    images: dict[str, Path] = {}
    for path in filter(is_image, files_below(folder)):
        real = os.path.realpath(path)
        require(
            real not in seen,
            f"{path} and {seen.get(real)} are one file, in two classes or splits: check data.splits, and any links",
        )
        images.setdefault(real, path)
    seen |= images
    return list(images.values())


def _unread(tops: list[Path], images: set[Path]) -> list[Path]:
    """Returns the folders, and then the files, that lie below any of `tops` and gave none of the images."""
    above = {folder for image in images for folder in image.parents}
    entered = (folder for folder in above if any(map(folder.is_relative_to, tops)))
    paths = {path for folder in entered for path in _visible(folder) if path.name != TINY_IMAGENET_LABELS}
    return sorted(paths - above - images, key=lambda path: (path.is_file(), path))


def name_within(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def files_below(folder: Path, entered: set[Path] | None = None) -> list[Path]:
    """Follows links, except to a folder that it has `entered` or that lies above the first."""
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


def _is_labelled(folder: Path) -> bool:
    folders = subfolders(folder)
    is_one_class = len(folders) == 1 and folders[0].name.lower() not in NOT_CLASSES and role_of(folder.name)
    return len(folders) > 1 or bool(is_one_class) or _is_annotated(folder)


def _unwrapped(folder: Path) -> Path:
    """Goes past folders that hold just one folder of folders, as an unpacked archive often does."""
    match subfolders(folder):
        case [only] if subfolders(only) and not (only.is_symlink() or _loose_images(folder) or _loose_images(only)):
            return _unwrapped(only)
    return folder
