"""List files, with the path of an image and its label on each line."""

import os
import re
import unicodedata
from decimal import Decimal
from itertools import filterfalse
from pathlib import Path
from typing import Any

from cl_replay.common.files import read_text
from cl_replay.data.readers.folder_layout import SUFFIXES, Labelled, name_within
from cl_replay.data.readers.reading import (
    ROLE_WORDS,
    choose_splits,
    require_distinct,
    splits_beside,
)
from cl_replay.data.summary import Summary
from cl_replay.data.tables.serving import MISSING
from cl_replay.errors import UsageError, listed, require

LIST_SUFFIXES = (".txt", ".lst", ".list")
IMAGE = rf".+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
NUMBER = re.compile(r"[-+]?\d{1,17}(\.\d*([eE][-+]?\d\d?)?|[eE][-+]\d\d?)?")
# A label may hold spaces only where quotes, a tab, a comma or a semicolon set it off.
LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>{IMAGE})(?P=quote)"""
    r"""(?:[\s,;]+"([^"]+)"|[\s,;]+'([^']+)'|\s*[\t,;]\s*([^\t,;"#|]+?)|\s+([^\s,;"#|]+))[\s,;]*""",
    re.IGNORECASE,
)


def list_files(source: Path, stated: list[Any]) -> list[Path]:
    """Returns the lists that a source and `data.splits` name, if any. A training list brings its test list."""
    lists = [_root(source) / Path(str(name)).expanduser() for name in stated]
    if source.is_dir():
        return lists if any(map(Path.is_file, lists)) else []
    require(
        not lists or source.resolve() in map(Path.resolve, lists),
        f"data.splits does not name {source.name}: give the folder of the images as data.source",
    )
    return lists or _with_test_list(source)


def read_lists(source: Path, files: list[Path], summary: Summary) -> dict[str, Labelled]:
    """Returns each split by the name of its list, the training split first."""
    root, places = _root(source), dict[str, str]()
    splits = {name_within(file, root): _read_list(file, root, places, summary) for file in files}
    labels = {label for images in splits.values() for label in images.values()}
    names = sorted(filterfalse(_is_whole_number, labels))
    require_distinct(names, f"Spell them one way in {files[0]}")
    if 0 < len(names) < len(labels):
        for name in names:
            require(name.casefold() not in MISSING, f"{files[0]}: drop the lines labelled {name!r}")
        summary.notes.append(f"Some labels are numbers, and others are names, such as {listed(names, 3)}.")
    return splits


def _read_list(file: Path, root: Path, places: dict[str, str], summary: Summary) -> Labelled:
    """`places` says where each image was listed, by its real path."""
    images: Labelled = {}
    folder = None
    for number, line in enumerate(_lines(file), 1):
        if not line.strip(",; \t") or (line.startswith("#") and not LINE.fullmatch(line.split()[0] + " 0")):
            continue
        where, found = f"{file}, line {number}", LINE.fullmatch(line)
        if not found:
            is_heading = not images and not re.search(r"[/\\]|\.\w", line)
            require(is_heading, f"{where} must be the path of an image and then one label, not {line[:100]!r}")
            summary.left_out.append(f"the heading {listed([line])} of {file.name}")
            continue
        name, label = found["path"].replace("\\", "/"), next(filter(None, found.groups()[2:])).strip()
        folder = folder or _start_of_paths(file, root, name)
        if not (image := _existing(folder / name)):
            raise UsageError(f"{where}: there is no file {folder / name}")
        real = os.path.realpath(image)
        require(real not in places, f"{where}: {name} is in {places.get(real)} too: drop one")
        places[real] = where
        images[image] = str(int(Decimal(label))) if _is_whole_number(label) else label  # 03 and 3.0 are one class.
    require(images, f"{file} lists no images: each line needs the path of one, and then its label")
    return images


def _is_whole_number(label: str) -> bool:
    return bool(NUMBER.fullmatch(label)) and float(label).is_integer()


def _root(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _start_of_paths(file: Path, root: Path, name: str) -> Path:
    """Returns the folder that a list's paths start from, judging by its first."""
    tried = dict.fromkeys([root, file.parent, root / "images", root / file.stem])
    found = {os.path.realpath(folder / name): folder for folder in tried if _existing(folder / name)}
    require(
        len(found) == 1,
        f"{file}: {name!r} is in {'several' if found else 'none'} of {', '.join(map(str, tried))}. "
        "Give the folder that the paths start from as data.source, and the lists as data.splits",
    )
    return found.popitem()[1]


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


def _lines(file: Path) -> list[str]:
    require(file.is_file(), f"data.splits: there is no list {file}")
    return [line.strip().strip("\ufeff\x1a") for line in read_text(file).splitlines()]


def _existing(path: Path) -> Path | None:
    """macOS stores accents in another form than editors do."""
    spellings = [path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))]
    return next(filter(os.path.isfile, spellings), None)
