"""List files, with the path of an image and its label on each line."""

import os
import re
from pathlib import Path
from typing import Any

from cl_replay.common.files import read_text
from cl_replay.data.readers.folder_layout import SUFFIXES, Labelled, name_within, require_one_place
from cl_replay.data.readers.reading import ROLES, require_distinct, require_no_gaps, role_of
from cl_replay.errors import UsageError, listed, require

LIST_SUFFIXES = (".txt", ".lst", ".list")
IMAGE = rf".+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
# A label may hold spaces only where quotes, a tab, a comma or a semicolon set it off.
LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>{IMAGE})(?P=quote)"""
    r"""(?:[\s,;]+"([^"]+)"|[\s,;]+'([^']+)'|\s*[\t,;]\s*([^\t,;"#|]+?)|\s+([^\s,;"#|]+))[\s,;]*""",
    re.IGNORECASE,
)


def read_lists(source: Path, stated: list[Any]) -> dict[str, Labelled]:
    """Returns each split's images under the name of its list.

    The result is empty if the source is a folder and `data.splits` names no list.
    """
    if source.is_dir():
        root, files = source, [source / Path(str(name)).expanduser() for name in stated]
    else:
        root, files = source.parent, _with_test_list(source)
    if not any(map(Path.is_file, files)):
        return {}
    splits = {name_within(file, root): _read_list(file, root) for file in files}
    labels = {label for images in splits.values() for _, label in images}
    require_distinct(labels, f"Spell them one way in {files[0]}")
    require_no_gaps(labels, files[0])
    require_one_place(splits)
    return splits


def _with_test_list(source: Path) -> list[Path]:
    """Returns the list, followed by the test list beside it if there is one.

    The names must match: `train_100.txt` goes with `val_100.txt`, and never with the `val.txt` of a larger set.
    """
    if role_of(source.stem) != "train":
        return [source]
    beside = [x for x in source.parent.glob(f"*{source.suffix}") if role_of(x.stem) in ("test", "validation")]
    for word in (*ROLES["test"], *ROLES["validation"]):
        if (other := source.with_name(source.name.replace("train", word))) in beside:
            return [source, other]
    require(
        not beside,
        f"cannot tell whether {source.name} is tested by {listed(x.name for x in beside)}: "
        "give their folder as data.source, and the lists as data.splits",
    )
    return [source]


def _read_list(file: Path, root: Path) -> Labelled:
    require(file.is_file(), f"data.splits: there is no list {file}")
    lines = enumerate(map(str.strip, read_text(file).splitlines()), 1)
    pairs = [_name_and_label(line, f"{file}, line {number}") for number, line in lines if line]
    require(pairs, f"{file} lists no images: each line needs the path of one, and then its label")
    folder = _start_of_paths(file, root, pairs[0][0])
    return [(folder / name, label) for name, label in pairs]


def _name_and_label(line: str, where: str) -> tuple[str, str]:
    if not (found := LINE.fullmatch(line)):
        raise UsageError(f"{where} must be the path of an image and then one label, not {line[:100]!r}")
    label = found[found.lastindex or 0].strip()
    return found["path"].replace("\\", "/"), str(int(label)) if label.isdecimal() else label  # 03 is the class 3.


def _start_of_paths(file: Path, root: Path, name: str) -> Path:
    """Returns the folder that a list's paths start from, judging by its first."""
    tried = dict.fromkeys([root, file.parent, root / "images", root / file.stem])
    found = {os.path.realpath(folder / name): folder for folder in tried if (folder / name).is_file()}
    require(
        len(found) == 1,
        f"{file}: {name!r} is in {'several' if found else 'none'} of {', '.join(map(str, tried))}. "
        "Give the folder that the paths start from as data.source, and the lists as data.splits",
    )
    return found.popitem()[1]
