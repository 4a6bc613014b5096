"""Reading a whole data set: by name, from a path, or from a PyTorch `Dataset`."""

import os
import re
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.limits import MAX_CLASSES
from cl_replay.data import storage
from cl_replay.data.readers.arrays import as_labels, as_names, as_samples
from cl_replay.data.readers.axes import axes_like
from cl_replay.data.readers.datasets import read_datasets
from cl_replay.data.readers.image_folder import read_images
from cl_replay.data.readers.image_lists import LIST_SUFFIXES
from cl_replay.data.readers.numpy_files import read_npz_source
from cl_replay.data.readers.reading import USE_A_DATASET, Raw, Reading, Split, listed, require_unset, unread_beside
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError, require

TORCHVISION = {"cifar100": "CIFAR100", "cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMES = ("digits", *TORCHVISION)
DOWNLOAD_PATIENCE_SECONDS = 60
FILE_SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".parquet", ".jsonl", ".txt", ".zip")
"""A missing `train.txt` must not be taken for an import path, which would run a user's `train.py`."""

Label = int | str


@dataclass
class Source:
    """Samples as `(N, C, H, W)`, `(N, C, L)` or `(N, features)`, and labels as positions in `classes`."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: list[Label]
    names: list[str]
    summary: Summary
    task_names: list[str] = field(default_factory=list, kw_only=True)
    tasks: tuple[Tensor, ...] = field(default=(), kw_only=True)
    """Where the source says which task a sample is of: the training samples' tasks, and the test samples'."""

    @cached_property
    def fingerprint(self) -> str:
        """Of the whole source, so no seed affects it."""
        return fingerprint([self.x_train, self.y_train, self.x_test, self.y_test], str(self.classes))

    @property
    def form(self) -> str:
        return form_of(self.x_train, self.names)


def form_of(x: Tensor, names: list) -> str:
    """A checksum of what a fingerprint of the samples `x` leaves out."""
    return fingerprint([], repr((list(x.shape[1:]), str(x.dtype), names)))


def known_name(source: str) -> str | None:
    """`CIFAR-100` and `FashionMNIST` are names too. To mean a folder called `mnist`, write `./mnist`."""
    letters = source.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMES if name.replace("-", "") == letters), None)


def path_of(source: Any) -> Path | None:
    """Returns the file or folder that a source names, if there is one."""
    if not isinstance(source, str | os.PathLike) or known_name(str(source)):
        return None
    path = Path(source).expanduser()
    return path if os.path.exists(path) else None  # noqa: PTH110 (Path raises on long text)


def load_source(source: Any, reading: Reading = Reading()) -> Source:
    where = str(source) if isinstance(source, str | os.PathLike) else "data.source"
    raw = _read(source, reading)
    xs, axes = _as_samples(where, raw, reading)
    classes, ys = _numbered(where, raw)
    _check_classes(where, classes, ys[0], reading)
    names = _class_names(classes, raw)
    if classes[0] == -1 and 0 in classes:
        raw.notes.append("The label -1 counts as a class, unless data.class_order leaves it out.")
    split_names = [split.name for split in raw.splits]
    if len(xs) == 1:
        split_names.append("every fifth sample of each class")
        parts = own_split(ys[0])
        xs, ys = [storage.select(xs[0], rows) for rows in parts], [ys[0][rows] for rows in parts]
    if copies := _count_copies(*map(storage.identities, xs)):
        raw.notes.append(f"{copies:,} of the {len(xs[1]):,} test samples equal a training sample.")
    summary = Summary.of(split_names, map(len, ys), names, axes, raw)
    return Source(xs[0], ys[0], xs[1], ys[1], classes, names, summary)


def load_split(source: str, reading: Reading) -> tuple[Tensor, list[Label]]:
    """Returns the samples and labels of the one split that `reading` names."""
    raw = _read(source, reading)
    [x], _ = _as_samples(source, raw, reading)
    return x, as_labels(source, raw.splits[0].y, len(x)).tolist()


def load_labelled(source: str, reading: Reading) -> tuple[Tensor, list[str], Raw]:
    """Returns the samples of a source's test split, or all if it has none, and the names of their classes."""
    raw = _read(source, reading)
    classes, ys = _numbered(source, raw)
    names = _class_names(classes, raw)
    if len(raw.splits) > 1:
        raw.left_out.append(f"the training split, {raw.splits.pop(0).name}")
    [x], _ = _as_samples(source, raw, reading)
    return x, [names[position] for position in ys[-1].tolist()], raw


def _read(source: Any, reading: Reading) -> Raw:
    # An extension inherits these two from a source that may have been of another kind.
    asked = replace(reading, image_size=None, fields=None) if reading.like else reading
    if path := path_of(source):
        require_unset(asked, path, "source_args", "fields")
        if path.is_dir() or path.suffix.lower() in LIST_SUFFIXES:
            raw = read_images(path, reading)
        else:
            require_unset(asked, path, "lazy", "image_size")
            raw = read_npz_source(path, reading.stated)
        if len(raw.splits) == 1 and not reading.splits:
            raw.warnings += unread_beside(path)
        return raw
    if isinstance(source, str | os.PathLike) and not _is_import_path(str(source)):
        if not (name := known_name(str(source))):
            raise UsageError(
                f"data.source: {source} is not a file, a folder, an import path or one of {listed(NAMES)}"
            )
        require_unset(asked, name, "source_args", "fields", "lazy", "image_size", "splits")
        return _digits() if name == "digits" else _torchvision(TORCHVISION[name])
    require_unset(asked, "a Dataset", "lazy")
    return read_datasets(source, reading)


def _is_import_path(source: str) -> bool:
    return bool(re.fullmatch(r"\w+([.:]\w+)+", source)) and not source.lower().endswith(FILE_SUFFIXES)


def _as_samples(source: str, raw: Raw, reading: Reading) -> tuple[list[Tensor], str]:
    axes, like = raw.axes or reading.axes, reading.like
    if raw.axes and not like:
        require_unset(reading, "pictures", "axes")
    if reading.lazy:
        return [split.x for split in raw.splits], str(axes)
    if like and not axes:
        axes = axes_like(raw.splits[0].x, like.shape, like.axes)
    named = {f"{source} ({split.name})": split.x for split in raw.splits}
    return as_samples(named, axes, like.dtype if like else None)


def _numbered(source: str, raw: Raw) -> tuple[list[Label], Sequence[Tensor]]:
    """Returns the classes of all splits in order, and each split's labels as positions among them."""
    ys = [as_labels(f"{source} ({split.name})", split.y, len(split.x)) for split in raw.splits]
    # Of the names "1", "2" and "other", a split may have only numbers. NumPy then makes text of those too.
    classes, positions = np.unique(np.concatenate(ys), return_inverse=True)
    return classes.tolist(), torch.from_numpy(positions).split(list(map(len, ys)))


def _check_classes(source: str, classes: list[Label], y_train: Tensor, reading: Reading) -> None:
    require(len(classes) <= MAX_CLASSES, f"{source} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    require(
        len(classes) > 1 or reading.like,
        f"{source} has one class, {classes[0]!r}, so any model is always right. {USE_A_DATASET}",
    )
    strangers = np.delete(classes, y_train).tolist()
    require(
        not strangers,
        f"{source}: the test set has classes that the training set lacks: {strangers[:5]}. "
        "If it is unlabelled, name another with data.splits",
    )
    require("" not in classes, f"{source}: some samples have an empty label")


def _count_copies(train: Tensor, test: Tensor) -> int:
    tested = Counter(hash(row.tobytes()) for row in test.numpy())
    return sum(tested.pop(hash(row.tobytes()), 0) for row in train.numpy())


def _class_names(labels: list[Label], raw: Raw) -> list[str]:
    given: dict[Any, str] = raw.class_names
    if given and isinstance(labels[0], int):
        from_zero = given.keys() == set(range(len(given)))
        if given.keys() >= set(labels):
            if from_zero and labels[0] > 0:
                raw.notes.append(
                    f"Class names count from the label 0, so the label {labels[0]} is {given[labels[0]]}."
                )
            return as_names(map(given.get, labels))
        if from_zero and len(given) == len(labels):
            return as_names(map(given.get, sorted(given)))
        raw.left_out.append(f"{len(given)} class names, which do not fit the labels {listed(labels)}")
    return list(map(str, labels))


def own_split(y: Tensor) -> tuple[Tensor, Tensor]:
    """Every fifth sample of a class is for testing, or the last of 2 to 4. No seed changes this."""
    test = torch.zeros(len(y), dtype=torch.bool)
    for rows in y.argsort(stable=True).split(y.bincount().tolist()):
        test[rows[min(4, len(rows) - 1) :: 5]] = len(rows) > 1
    return (~test).nonzero().flatten(), test.nonzero().flatten()


def _digits() -> Raw:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Raw([Split("digits", np.round(digits.images * 255 / 16).astype(np.uint8), digits.target)])


def _torchvision(name: str) -> Raw:
    from torchvision import datasets

    splits, patience = [], socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_PATIENCE_SECONDS)  # torchvision would wait for ever.
    try:
        for split in ("train", "test"):
            dataset = getattr(datasets, name)(storage.data_folder(), train=split == "train", download=True)
            splits.append(Split(split, np.asarray(dataset.data), np.asarray(dataset.targets)))
    except Exception as error:
        raise UsageError(
            f"cannot download or read {name} in {storage.data_folder()} ({error}). "
            "Set CL_REPLAY_DATA to a folder that has it, or give an .npz file as data.source"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    return Raw(splits, dict(enumerate(dataset.classes)))
