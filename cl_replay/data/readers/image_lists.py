"""List files, with the path of an image and its label on each line."""

import os
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from cl_replay.data.readers.folder_layout import SUFFIXES, Labelled, name_within
from cl_replay.data.readers.reading import (
    ROLE_WORDS,
    choose_splits,
    listed,
    require_one_spelling,
    role_of,
    splits_beside,
)
from cl_replay.errors import UsageError, require

LIST_SUFFIXES = (".txt", ".lst", ".list")
IMAGE = rf".+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
NUMBER = re.compile(r"[-+]?\d{1,17}(\.\d*([eE][-+]?\d\d?)?|[eE][-+]\d\d?)?")
NO_LABEL = {"na", "n/a", "nan", "null", "none", "?", "-"}
# A label may hold spaces only where quotes, a tab, a comma or a semicolon set it off.
LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>{IMAGE})(?P=quote)"""
    r"""(?:[\s,;]+"([^"]+)"|[\s,;]+'([^']+)'|\s*[\t,;]\s*([^\t,;"#|]+?)|\s+([^\s,;"#|]+))[\s,;]*""",
    re.IGNORECASE,
)


class ImageLists:
    """`splits` has each split's images with their classes, by the name of its list, the training split first."""

    def __init__(self, root: Path, lists: list[Path]) -> None:
        self.root = root
        self.left_out: list[str] = []
        self.notes: list[str] = []
        self._places: dict[str, tuple[str, int]] = {}
        self.splits = {name_within(file, root): self._read(file) for file in lists}
        numbers = self._numbers({label for images in self.splits.values() for _, label in images}, lists[0])
        for name, images in self.splits.items():
            self.splits[name] = [(image, numbers.get(label, label)) for image, label in images]

    def _numbers(self, labels: set[str], file: Path) -> dict[str, str]:
        """One spelling for each label that is a number, so that 03 and 3.0 are one class."""
        numbers = {x: str(int(Decimal(x))) for x in labels if NUMBER.fullmatch(x) and float(x).is_integer()}
        names = sorted(labels - set(numbers))
        require_one_spelling(names, f"{file}: the labels")
        if numbers and names:
            for name in names:
                require(name.casefold() not in NO_LABEL, f"{file}: drop the lines labelled {name!r}")
            self.notes.append(f"Some labels are numbers, and others are names, such as {listed(names, 3)}.")
        return numbers

    def _read(self, file: Path) -> Labelled:
        images: Labelled = []
        folder = None
        for number, line in enumerate(_lines(file), 1):
            if not line.strip(",; \t") or (line.startswith("#") and not LINE.fullmatch(line.split()[0] + " 0")):
                continue
            where, found = f"{file}, line {number}", LINE.fullmatch(line)
            if not found and not images and not re.search(r"[/\\]|\.\w", line):
                self.left_out.append(f"the heading {listed([line])} of {file.name}")
                continue
            if not found:
                raise UsageError(f"{where} must be the path of an image and then one label, not {line[:100]!r}")
            name = found["path"].replace("\\", "/")
            folder = folder or self._folder(file, name, where)
            if not (image := _existing(folder / name)):
                raise UsageError(f"{where}: there is no file {folder / name}")
            first = self._places.setdefault(os.path.realpath(image), (file.name, number))
            require(
                first == (file.name, number), f"{where}: {name} is in {first[0]}, line {first[1]} too: drop one"
            )
            images.append((image, next(filter(None, found.groups()[2:])).strip()))
        require(images, f"{file} lists no images: each line needs the path of one, and then its label")
        return images

    def _folder(self, file: Path, name: str, where: str) -> Path:
        """The one that a list's paths start from."""
        tried = dict.fromkeys([self.root, file.parent, self.root / "images", self.root / file.stem])
        found = {os.path.realpath(folder / name): folder for folder in tried if _existing(folder / name)}
        require(
            len(found) == 1,
            f"{where}: {name!r} is in {'several' if found else 'none'} of {', '.join(map(str, tried))}. "
            "Give the folder that the paths start from as data.source, and the lists as data.splits",
        )
        return next(iter(found.values()))


def named_lists(source: Path, stated: list[Any]) -> list[Path]:
    """The lists that a source and `data.splits` name, if they name any. A training list brings its test list."""
    root = source if source.is_dir() else source.parent
    if not stated:
        return _with_test_list(source) if source.is_file() else []
    lists = [root / Path(str(name)).expanduser() for name in stated]
    if source.is_dir() and not any(x.is_file() or (x.suffix in LIST_SUFFIXES and not x.exists()) for x in lists):
        return []
    for file in lists:
        require(file.is_file(), f"data.splits: there is no list {file}")
    require(len({file.resolve() for file in lists}) == len(lists), "data.splits: train and test are one list")
    require(
        source.is_dir() or any(map(source.samefile, lists)),
        f"data.splits does not name {source.name}: give the folder of the images as data.source",
    )
    return lists


def _with_test_list(source: Path) -> list[Path]:
    """`train_100.txt` goes with `val_100.txt`, and never with the `val.txt` of a larger set."""
    beside = splits_beside(source)
    stems = [Path(name).stem for name in beside if _without_role(Path(name).stem) == _without_role(source.stem)]
    require(
        stems or not beside,
        f"cannot tell whether {source.name} is tested by {listed(beside)}: name its lists in data.splits, "
        f"such as {{train: {source.name}, test: NAME}}",
    )
    stems = choose_splits(str(source.parent), [source.stem, *stems]) if stems else [source.stem]
    return [source.with_stem(stem) for stem in stems]


def _without_role(stem: str) -> str:
    return re.sub("|".join(sorted(ROLE_WORDS, key=len, reverse=True)), "", stem.lower())


def lists_in(folder: Path) -> list[Path]:
    """Those whose names say which split they are, if one is for training."""
    lists = sorted(x for x in folder.iterdir() if x.suffix.lower() in LIST_SUFFIXES and role_of(x.stem))
    return lists if any(role_of(file.stem) == "train" for file in lists) else []


def _lines(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file} is not UTF-8 text, from line {line}: save it so") from error
    require("\0" not in text, f"{file} is not UTF-8 text: save it so")
    return [line.strip().strip("\ufeff\x1a") for line in text.split("\n")]


def _existing(path: Path) -> Path | None:
    """macOS stores accents in another form than editors do."""
    spellings = [path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))]
    return next(filter(os.path.isfile, spellings), None)
