"""Reads NumPy's files, and finds the samples and labels among an .npz file's arrays. Nothing is unpickled."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from cl_replay.common.limits import check_samples
from cl_replay.data import storage
from cl_replay.data.readers.arrays import as_names
from cl_replay.data.readers.labelled import Part, array_source
from cl_replay.data.readers.reading import ROLES, USE_A_DATASET, Reading, role_of
from cl_replay.data.source import Source
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError, listed, require

PARTS = {
    "x": ("x", "images", "image", "imgs", "data", "features", "inputs", "samples"),
    "y": ("y", "labels", "label", "targets", "target"),
}
CLASS_NAMES = ("classes", "class_names", "label_names", "target_names")
STATE_SPLITS = "set data.splits, such as {train: [images, labels], test: [test_images, test_labels]}"


class Npz:
    """An .npz file. An array's size is checked before it is read, and a large array is memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path, self.members = path, []
        with suppress(zipfile.BadZipFile, ValueError):
            self._archive = zipfile.ZipFile(path)
            self.members = [name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy")]
        require(
            self.members,
            f"{path} is not an intact .npz file or an image folder. If it is an archive, unpack it. "
            + USE_A_DATASET,
        )

    def read(self, name: str) -> np.ndarray:
        require(name in self.members, f"{self.path} has no array {name!r}; it holds {listed(self.members)}")
        check_samples(f"{self.path}: {name}", self.shape(name))
        member = self._archive.getinfo(f"{name}.npy")
        with _reading(f"{self.path}: {name}"):
            if member.file_size <= storage.memory_budget():
                return npy.read_array(self._archive.open(member), allow_pickle=False)
            # NumPy can map only a file of its own. The map outlives the file's name.
            with tempfile.TemporaryDirectory(dir=storage.cache_folder(member.file_size)) as folder:
                return npy.open_memmap(self._archive.extract(member, folder), "r")

    def shape(self, name: str) -> tuple[int, ...]:
        with _reading(f"{self.path}: {name}"), self._archive.open(f"{name}.npy") as file:
            is_first_version = npy.read_magic(file) == (1, 0)
            return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)[0]

    def find(self, part: str, role: str | None) -> str | None:
        """Returns the name of the array that is `part`, x or y, of the split with this `role`.

        With no role, it looks for a name that mentions no split.
        """
        words, splits = "|".join(PARTS[part]), "|".join(ROLES[role]) if role else ""
        pattern = f"({words})[-_ ]?({splits})|({splits})[-_ ]?({words})" if role else words
        found = [name for name in self.members if re.fullmatch(pattern, name.lower())]
        require(len(found) < 2, f"{self.path}: any of {listed(found)} could be {part}: {STATE_SPLITS}")
        return found[0] if found else None


@contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise UsageError(f"cannot read {where}: {error}") from error


def read_npz(reading: Reading, summary: Summary) -> Source:
    file = Npz(reading.path)
    pairs = list(map(_stated_pair, reading.stated)) or _named_pairs(file)
    require(len(dict(pairs)) == len(pairs), "data.splits names the same samples for train and test")
    used, class_names = set(chain(*pairs)), {}
    if named := [x for wanted in CLASS_NAMES for x in file.members if x.lower() == wanted and x not in used]:
        class_names = dict(enumerate(as_names(file.read(named[0]).flat)))
        used.add(named[0])
    parts = [Part(f"{x}, {y}", file.read(x), file.read(y)) for x, y in pairs]
    unused = summary.leave_out("the arrays", file.members, used)
    if len(pairs) == 1 and not reading.stated:
        sample = parts[0].x.shape[1:]
        doubtful = [n for n in unused if role_of(n) or "split" in n.lower() or file.shape(n)[1:] == sample != ()]
        require(
            not doubtful,
            f"{file.path}: {listed(doubtful)} may hold a test set, which would be ignored: {STATE_SPLITS}",
        )
    return array_source(parts, class_names, reading, summary)


def read_samples(path: Path) -> np.ndarray:
    """Reads the samples of an .npy or .npz file, which need not have labels."""
    if path.suffix.lower() == ".npy":
        with _reading(path):
            return npy.open_memmap(path, "r")
    file = Npz(path)
    name = file.members[0] if len(file.members) == 1 else file.find("x", None) or file.find("x", "test")
    return file.read(name or "x")


def _stated_pair(names: Any) -> tuple[str, str]:
    match names:
        case [x, y]:
            return str(x), str(y)
    raise UsageError(f"each split of an .npz file is two arrays, of samples and of labels: {STATE_SPLITS}")


def _named_pairs(file: Npz) -> list[tuple[str, str]]:
    pairs = []
    for role, otherwise in (("train", None), ("test", "validation")):
        used = role if file.find("x", role) else otherwise
        x, y = file.find("x", used), file.find("y", used)
        if x and y:
            pairs.append((x, y))
        elif x or not pairs:
            raise UsageError(
                f"{file.path} lacks x_{role} or y_{role}; it holds {listed(file.members)}: {STATE_SPLITS}"
            )
    return pairs
