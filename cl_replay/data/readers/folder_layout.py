"""Which folders are splits and which are classes, and the images in each."""

import os
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from cl_replay.data.readers.reading import ROLE_WORDS, USE_A_DATASET, choose_splits, listed, role_of
from cl_replay.errors import require

# The last few may not open. An error is better than leaving a user's photos out in silence.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *(".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".dcm"),
}
NOT_CLASSES = {"images", "imgs", "jpegimages", "annotations", "masks", "labels", "unlabeled", "unlabelled"}
TINY_IMAGENET_LABELS = "val_annotations.txt"
STATE_SPLITS = "set data.splits, such as {train: NAME, test: NAME}, or {train: .} if these folders are the classes"

Labelled = list[tuple[Path, str]]


class FolderLayout:
    """`splits` has each split's images with their classes, by the name of its folder, the training split first."""

    def __init__(self, root: Path, stated: list[Any]) -> None:
        self.root = root
        self.left_out: list[str] = []
        self.notes: list[str] = []
        self._other_files: list[Path] = []
        self._first_seen: dict[str, tuple[Path, Path]] = {}
        """For each image's real path: the path by which it was found, and the class folder that it counts for."""
        places = self._stated(stated) if stated else [(folder, "") for folder in self._found(_unwrapped(root))]
        self.splits: dict[str, Labelled] = {}
        for number, (folder, inner) in enumerate(places):
            name = self._name(folder / "*" / inner if inner else folder)
            self.splits[name] = self._list_split(folder, inner, is_test=number > 0)
        self._note_rest(root, [folder for folder, _ in places])
        if self._other_files:
            self.left_out.append(f"files that are not images: {listed(map(self._name, self._other_files), 4)}")

    def _stated(self, stated: list[Any]) -> list[tuple[Path, str]]:
        """Each split's folder of classes, and for a name such as `*/train` the folder within each class's."""
        places = []
        for name in stated:
            require(not isinstance(name, list | tuple | dict), f"data.splits: a split is one folder, not {name}")
            outer, _, inner = str(name).partition("*")
            require((self.root / outer).is_dir(), f"data.splits: there is no folder {self.root / outer}")
            places.append((self.root / outer if inner else _unwrapped(self.root / outer), inner.strip("/")))
        return places

    def _found(self, root: Path) -> list[Path]:
        folders = {folder.name: _unwrapped(folder) for folder in subfolders(root)}
        trees = [name for name, folder in folders.items() if _is_labelled(folder)]
        if any(role_of(name) == "train" for name in trees):
            chosen = choose_splits(str(root), trees)
            unlabelled = [name for name in folders if name not in trees and role_of(name) in ("test", "validation")]
            require(
                len(chosen) == 2 or not unlabelled,
                f"{root}: {listed(unlabelled)} has no folder for each class, so it cannot be the test set. To test "
                f"on a part of the training set, set data.splits to {{train: {self._name(folders[chosen[0]])}}}",
            )
            return [folders[name] for name in chosen]
        # `train` alone may be a class, as in CIFAR-100.
        splits = [name for name in folders if name.lower() in ROLE_WORDS]
        generic = [name for name in folders if name.lower() in NOT_CLASSES]
        paired = len(folders) < 4 and sum(map(bool, map(role_of, folders))) > 1
        require(
            not generic and len(splits) < 2 and not paired,
            f"{root}: {listed(generic or splits or folders)} cannot be told from classes: {STATE_SPLITS}. "
            + USE_A_DATASET,
        )
        inner = Counter(each.name for name in trees for each in subfolders(folders[name]))
        nested = [name for name in trees if not any(map(is_image, _visible(folders[name])))]
        require(
            len(inner.keys() & folders.keys()) < 2
            and (not nested or (2 * len(nested) < len(folders) and max(inner.values()) == 1)),
            f"{root}: the folders in {listed(nested or trees)} may be the classes, or parts of one: "
            f"{STATE_SPLITS}; '*/NAME' names one folder within each class's",
        )
        return [root]

    def _list_split(self, folder: Path, inner: str, is_test: bool) -> Labelled:
        if _is_annotated(folder):
            return self._list_annotated(folder)
        require(subfolders(folder), f"{folder} needs a folder of images for each class. {USE_A_DATASET}")
        images = []
        for path in _visible(folder):
            if path.is_dir():
                own = self._images(path / inner) if (path / inner).is_dir() else []
                require(own or is_test, f"the class folder {path / inner} holds no images")
                images += [(image, path.name) for image in own]
            else:
                require(not is_image(path), f"{path} has no class: move it into a class's folder")
                self._other_files.append(path)
        require(images, f"{folder / '*' / inner} holds no images")
        deeper = [image.parent.name for image, name in images if image.parent != folder / name / inner]
        if deeper:
            names = listed(dict.fromkeys(deeper), 4)
            self.notes.append(f"{len(deeper):,} images in subfolders ({names}) count for the class above them.")
        return images

    def _list_annotated(self, folder: Path) -> Labelled:
        rows = [line.split() for line in (folder / TINY_IMAGENET_LABELS).read_text("utf-8-sig").splitlines()]
        classes = {row[0]: row[1] for row in rows if len(row) > 1}
        images = self._images(folder)
        self._other_files.remove(folder / TINY_IMAGENET_LABELS)
        unknown = [image.name for image in images if image.name not in classes]
        require(not unknown, f"{folder / TINY_IMAGENET_LABELS} gives no class for {listed(unknown)}")
        return sorted(((image, classes[image.name]) for image in images), key=lambda pair: pair[1])

    def _images(self, folder: Path) -> list[Path]:
        """Lists each image below a class's folder once, however many links lead to it."""
        images = []
        for path in files_below(folder):
            if not is_image(path):
                self._other_files.append(path)
                continue
            first, first_folder = self._first_seen.setdefault(os.path.realpath(path), (path, folder))
            if first is path:
                images.append(path)
                continue
            require(
                first != path and first_folder == folder,
                f"{path} and {first} are one file, in two classes or splits: check data.splits, and any links",
            )
            self.left_out.append(f"the link {self._name(path)}, to an image that is read already")
        return images

    def _note_rest(self, folder: Path, used: list[Path]) -> None:
        if folder in used:
            return
        for path in _visible(folder):
            if any(each.is_relative_to(path) for each in used):
                self._note_rest(path, used)
            elif path.is_dir() or is_image(path):
                self.left_out.append(f"the {'folder' if path.is_dir() else 'image'} {self._name(path)}")
            else:
                self._other_files.append(path)

    def _name(self, path: Path) -> str:
        return name_within(path, self.root)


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
    return [path for path in _visible(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _is_annotated(folder: Path) -> bool:
    return (folder / TINY_IMAGENET_LABELS).is_file()


def _is_labelled(folder: Path) -> bool:
    folders = subfolders(folder)
    is_one_class = len(folders) == 1 and folders[0].name.lower() not in NOT_CLASSES and role_of(folder.name)
    return len(folders) > 1 or bool(is_one_class) or _is_annotated(folder)


def _unwrapped(folder: Path) -> Path:
    """Past folders that hold just one folder of folders, as an unpacked archive often does."""
    inner = subfolders(folder)
    if len(inner) != 1 or inner[0].is_symlink() or any(map(is_image, _visible(folder))):
        return folder
    only = inner[0]
    is_wrapper = subfolders(only) and not any(map(is_image, _visible(only)))
    return _unwrapped(only) if is_wrapper else folder
