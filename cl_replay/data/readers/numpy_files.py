"""NumPy's files, and which of an .npz file's arrays are the samples and labels. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from cl_replay.data import storage
from cl_replay.data.readers.arrays import as_names
from cl_replay.data.readers.reading import ROLES, USE_A_DATASET, Raw, Split, listed, role_of
from cl_replay.errors import UsageError, require
from cl_replay.limits import check_samples

PARTS = {
    "x": ("x", "images", "image", "imgs", "data", "features", "inputs", "samples"),
    "y": ("y", "labels", "label", "targets", "target"),
}
CLASS_NAMES = ("classes", "class_names", "label_names", "target_names")
STATE_SPLITS = "set data.splits, such as {train: [images, labels], test: [test_images, test_labels]}"


class Npz:
    def __init__(self, path: Path) -> None:
        self.path = path
        is_zip = zipfile.is_zipfile(path)
        require(is_zip or path.suffix.lower() != ".npz", f"{path} is not a whole .npz file")
        unread = f"{path} is not an .npz file or an image folder. {USE_A_DATASET}"
        require(is_zip and not path.name.lower().endswith((".pt", ".pth", ".ckpt", ".xlsx")), unread)
        with self._archive() as archive:
            members = archive.infolist()
        arrays = all(member.filename.endswith(".npy") for member in members)
        require(arrays or path.suffix.lower() == ".npz", f"{path} is an archive: unpack it, and name the folder")
        self.members = {member.filename.removesuffix(".npy"): member for member in members}

    def read(self, name: str) -> np.ndarray:
        require(name in self.members, f"{self.path} has no array {name!r}; it holds {listed(self.members)}")
        with self._archive() as archive, archive.open(self.members[name]) as file:
            return _read_array(f"{self.path}: {name}", file, self.members[name].file_size)

    def shape(self, name: str) -> tuple[int, ...]:
        member = self.members[name]
        with self._archive() as archive, archive.open(member) as file:
            is_array = member.filename.endswith(".npy")
            return _read_header(f"{self.path}: {name}", file, member.file_size)[0] if is_array else ()

    def find(self, part: str, role: str | None) -> str | None:
        """The array that is `part` (x or y) of the split with `role`, or of no split."""
        words, splits = "|".join(PARTS[part]), "|".join(ROLES[role]) if role else ""
        pattern = f"({words})[-_ ]?({splits})|({splits})[-_ ]?({words})" if role else words
        found = [name for name in self.members if re.fullmatch(pattern, name.lower())]
        plain = [name for name in found if re.fullmatch(f"{part}(_train|_test|_val)?", name.lower())]
        found = plain or found
        require(len(found) < 2, f"{self.path}: any of {listed(found)} could be {part}: {STATE_SPLITS}")
        return found[0] if found else None

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UsageError(f"{self.path} is damaged: {error}") from error


def read_npz_source(path: Path, stated: dict[str, Any] | None) -> Raw:
    file = Npz(path)
    pairs = _stated_pairs(stated) if stated else _named_pairs(file)
    raw = Raw([Split(f"{x}, {y}", file.read(x), file.read(y), x, y) for x, y in pairs])
    unused = [name for name in file.members if not any(name in pair for pair in pairs)]
    if named := [name for wanted in CLASS_NAMES for name in unused if name.lower() == wanted]:
        raw.class_names = dict(enumerate(as_names(file.read(named[0]))))
        unused.remove(named[0])
    if len(pairs) == 1 and not stated:
        sample = raw.splits[0].x.shape[1:]
        doubtful = [n for n in unused if role_of(n) or "split" in n.lower() or file.shape(n)[1:] == sample != ()]
        require(
            not doubtful, f"{path}: {listed(doubtful)} may hold a test set, which would be ignored: {STATE_SPLITS}"
        )
    if unused:
        raw.left_out.append(f"the arrays {listed(unused)}")
    return raw


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _read_array(str(path), file, path.stat().st_size)


def _stated_pairs(stated: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = [stated[role] for role in ("train", "test") if role in stated]
    require(
        all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs),
        f"each split of an .npz file is two arrays, of samples and of labels: {STATE_SPLITS}",
    )
    require(len({str(x) for x, _ in pairs}) == len(pairs), "data.splits names the same samples for train and test")
    return [(str(x), str(y)) for x, y in pairs]


def _named_pairs(file: Npz) -> list[tuple[str, str]]:
    pairs = []
    for role, otherwise in (("train", None), ("test", "validation")):
        used = role if file.find("x", role) else otherwise
        x, y = file.find("x", used), file.find("y", used)
        if x:
            file.shape(x)  # A size past the limits is the first thing to say.
        if x and y:
            pairs.append((x, y))
        elif x or role == "train":
            lacking = "x_train and y_train" if role == "train" else f"the labels of {x}"
            raise UsageError(f"{file.path} lacks {lacking}; it holds {listed(file.members)}: {STATE_SPLITS}")
    return pairs


def _read_header(where: str, file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
    except ValueError as error:
        raise UsageError(f"{where} is not a NumPy array: {error}") from error
    check_samples(where, shape)
    is_whole = dtype.hasobject or math.prod(shape) * dtype.itemsize <= size - file.tell()
    require(is_whole, f"{where} is cut short of shape {shape}")
    return shape, column_major, dtype


def _read_array(where: str, file: IO[bytes], size: int) -> np.ndarray:
    shape, column_major, dtype = _read_header(where, file, size)
    require(
        not dtype.hasobject, f"{where} holds Python objects, which are never unpickled: save numbers or strings"
    )
    array = storage.allocate(shape, dtype)
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, len(raw), 2**24):
        raw[start : start + 2**24] = np.frombuffer(file.read(min(2**24, len(raw) - start)), np.uint8)
    return array.reshape(shape[::-1]).T if column_major else array
