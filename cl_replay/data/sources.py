"""Reading a whole data set: by name, from a path, or from a PyTorch `Dataset`."""

import importlib.util
import os
import socket
from collections import Counter
from dataclasses import dataclass, field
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
from cl_replay.data.readers.reading import USE_A_DATASET, Raw, Reading, Split, listed, unread_beside
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError, require

TORCHVISION = {"cifar100": "CIFAR100", "cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMES = ("digits", *TORCHVISION)
DOWNLOAD_PATIENCE_SECONDS = 60
LAZY_SOURCES = "data.lazy is for a folder or a list of image files: unset it"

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


def load_source(source: Any, reading: Reading = Reading()) -> Source:
    where = str(source) if isinstance(source, str | os.PathLike) else "data.source"
    return _from_raw(where, _read(source, reading), reading)


def load_split(source: str, reading: Reading) -> tuple[Tensor, list[Label]]:
    """The samples and labels of the one split that `reading` names."""
    raw = _read(source, reading)
    [x], _ = _as_samples(source, raw, reading)
    return x, as_labels(source, raw.splits[0].y, len(x)).tolist()


def load_labelled(source: str, reading: Reading) -> tuple[Tensor, list[str], Raw]:
    """The samples of a source's test split, or all if it has none, and the names of their classes."""
    raw = _read(source, reading)
    every = np.unique(np.concatenate([as_labels(source, own.y, len(own.x)) for own in raw.splits])).tolist()
    names = dict(zip(map(str, every), _class_names(every, raw), strict=True))
    if len(raw.splits) > 1:
        raw.left_out.append(f"the training split, {raw.splits.pop(0).name}")
    [x], _ = _as_samples(source, raw, reading)
    return x, [names[str(label)] for label in as_labels(source, raw.splits[0].y, len(x)).tolist()], raw


def _read(source: Any, reading: Reading) -> Raw:
    if not isinstance(source, str | os.PathLike) or _is_import_path(str(source)):
        require(not reading.lazy, LAZY_SOURCES)
        return read_datasets(source, reading)
    name, path = known_name(str(source)), Path(source).expanduser()
    require(
        name or path.exists(),
        f"data.source: {str(source)!r} is not a file, a folder, an import path or one of {', '.join(NAMES)}",
    )
    has_files = not name and (path.is_dir() or path.suffix.lower() in LIST_SUFFIXES)
    require(has_files or not reading.lazy, LAZY_SOURCES)
    unused: dict[str, Any] = {"source_args": reading.source_args, "splits": reading.splits if name else None}
    if not reading.like:
        unused |= {"fields": reading.fields, "image_size": None if has_files else reading.image_size}
    for setting, value in unused.items():
        require(value is None, f"data.{setting} has no meaning for the source {source}")
    if name:
        return _digits() if name == "digits" else _torchvision(TORCHVISION[name])
    raw = read_images(path, reading) if has_files else read_npz_source(path, reading.stated)
    if len(raw.splits) == 1 and not reading.splits:
        raw.warnings += unread_beside(path)
    return raw


def _is_import_path(source: str) -> bool:
    package, *rest = source.replace(":", ".").split(".")
    is_dotted = bool(rest) and all(part.isidentifier() for part in (package, *rest))
    if (
        not is_dotted
        or rest[-1].lower() in ("npz", "npy", "csv", "tsv", "parquet", "jsonl", "txt", "zip")
        or Path(source).exists()
    ):
        return False
    return package == "__main__" or importlib.util.find_spec(package) is not None


def _as_samples(source: str, raw: Raw, reading: Reading) -> tuple[list[Tensor], str]:
    axes, like = raw.axes or reading.axes, reading.like
    require(
        like or not (raw.axes and reading.axes),
        f"data.axes has no meaning for {source}, whose samples are pictures",
    )
    if reading.lazy:
        return [split.x for split in raw.splits], str(axes)
    if like and not axes:
        axes = axes_like(raw.splits[0].x, like.shape, like.axes)
    named = {f"{source}: {split.x_name}": split.x for split in raw.splits}
    return as_samples(named, axes, like.dtype if like else None)


def _from_raw(source: str, raw: Raw, reading: Reading) -> Source:
    xs, axes = _as_samples(source, raw, reading)
    ys = [as_labels(f"{source}: {s.y_name}", s.y, len(x)) for s, x in zip(raw.splits, xs, strict=True)]
    (train, *_), test = raw.splits, raw.splits[-1]
    shapes = [tuple(x.shape[1:]) for x in xs]
    require(
        shapes[0] == shapes[-1],
        f"{source}: {train.x_name} holds samples of shape {shapes[0]}, {test.x_name} of {shapes[-1]}",
    )
    if ys[0].dtype.kind != ys[-1].dtype.kind:  # Of the names "1", "2" and "other", a split may have only numbers.
        ys = [y.astype(str) for y in ys]
    unique = np.unique(ys[0])
    require(len(unique) <= MAX_CLASSES, f"{source} has {len(unique):,} classes; the limit is {MAX_CLASSES:,}")
    classes = unique.tolist()
    require(
        len(classes) > 1 or reading.like,
        f"{source} has one class, {classes[0]!r}, so any model is always right. {USE_A_DATASET}",
    )
    strangers = sorted(set(np.unique(ys[-1]).tolist()) - set(classes))
    require(
        not strangers,
        f"{source}: the test set has classes that the training set lacks: {strangers[:5]}. "
        "If it is unlabelled, name another with data.splits",
    )
    require("" not in classes, f"{source}: some samples have an empty label")
    names = _class_names(classes, raw)
    if classes[0] == -1 and 0 in classes:
        raw.notes.append("The label -1 counts as a class, unless data.class_order leaves it out.")
    labels = [torch.from_numpy(np.searchsorted(unique, y)) for y in ys]
    split_names = [train.name, test.name]
    if len(xs) == 1:
        split_names[1] = "every fifth sample of each class"
        rows = own_split(labels[0])
        xs, labels = [storage.select(xs[0], part) for part in rows], [labels[0][part] for part in rows]
    if copies := _count_copies(*map(storage.identities, xs)):
        raw.notes.append(f"{copies:,} of the {len(xs[1]):,} test samples equal a training sample.")
    summary = Summary.of(split_names, [len(y) for y in labels], names, axes, raw)
    return Source(xs[0], labels[0], xs[1], labels[1], classes, names, summary)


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
            return as_names(given[label] for label in labels)
        if from_zero and len(given) == len(labels):
            return as_names(given[number] for number in sorted(given))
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
    return Raw([Split("digits", np.round(digits.images * 255 / 16).astype(np.uint8), digits.target, "x", "y")])


def _torchvision(name: str) -> Raw:
    from torchvision import datasets

    splits, patience = [], socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_PATIENCE_SECONDS)  # torchvision would wait for ever.
    try:
        for split in ("train", "test"):
            dataset = getattr(datasets, name)(storage.data_folder(), train=split == "train", download=True)
            x, y = (torch.as_tensor(part).numpy() for part in (dataset.data, dataset.targets))
            splits.append(Split(split, x, y, f"x_{split}", f"y_{split}"))
    except Exception as error:
        raise UsageError(
            f"cannot download or read {name} in {storage.data_folder()} ({error}). "
            "Set CL_REPLAY_DATA to a folder that has it, or give an .npz file as data.source"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    return Raw(splits, dict(enumerate(dataset.classes)))
