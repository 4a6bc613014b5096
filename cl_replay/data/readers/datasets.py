"""Reads any PyTorch `Dataset`. It is read once, so its code for each sample stays out of the training loop."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from more_itertools import all_equal
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from cl_replay.common.seeding import seeded
from cl_replay.data import storage
from cl_replay.data.readers.arrays import SEVERAL_LABELS, as_array
from cl_replay.data.readers.dataset_names import are_numbered_alike, class_names
from cl_replay.data.readers.labelled import Part, array_source
from cl_replay.data.readers.numpy_files import PARTS
from cl_replay.data.readers.pictures import as_pixels, is_grey
from cl_replay.data.readers.reading import ROLES, Reading, choose_splits
from cl_replay.data.source import Source
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError, listed, require
from cl_replay.settings.description import import_object

LEAST_ROOM = 2**30
"""An iterable data set may fill this many bytes, even if the memory budget is smaller."""
SAMPLE_OVERHEAD = 1024

Pair = tuple[np.ndarray, Any]
"""A sample's input and label."""


def read_datasets(reading: Reading, summary: Summary) -> Source:
    """Reads a data set, a dict of data sets by split, or the import path of code that makes either."""
    reader = _Reader(reading)
    with seeded(0, "data set"):
        parts = [reader.read(*named) for named in _by_split(reading, summary).items()]
    if reader.has_pictures:
        require(reading.like or not reading.axes, "data.axes has no meaning for pictures: unset it")
        summary.axes = "NCHW"
        if reader.is_grey:
            parts = [part._replace(x=part.x[:, :1]) for part in parts]
    return array_source(parts, reader.class_names or {}, reading, summary)


def read_rows(where: str, count: int, row: Callable[[int], Pair]) -> tuple[np.ndarray, list[Any]]:
    """Gathers the inputs of `count` rows in one array, and their labels in a list."""
    require(count, f"{where} has no samples")
    first, labels = row(0)[0], []
    x = storage.allocate([count, *first.shape], first.dtype)
    for number in range(count):
        values, label = row(number)
        if values.shape != first.shape or (values.dtype == "uint8") != (first.dtype == "uint8"):
            raise UsageError(
                f"{where} must have one shape and scale, not {first.dtype} {first.shape} and {values.dtype} "
                f"{values.shape}: resize them in the data set, or for pictures set data.image_size"
            )
        x = x.astype(np.promote_types(x.dtype, values.dtype), copy=False)
        x[number] = values
        labels.append(label)
    return x, labels


def _by_split(reading: Reading, summary: Summary) -> dict[str, Any]:
    """Returns the data sets to train and to test on, by their names."""
    source, stated = reading.source, reading.stated
    if isinstance(source, str):
        create, shared = import_object("data.source", source), reading.source_args or {}
        if stated and all(isinstance(each, Mapping) for each in stated):
            return {role: _make(create, {**shared, **more}) for role, more in zip(ROLES, stated, strict=False)}
        source = _make(create, shared)
        # EMNIST has both, and its `split` names a variant.
        choices = [name for name in ("train", "split") if isinstance(getattr(source, name, None), bool | str)]
        choices += {"train", "split"}.intersection(inspect.signature(create).parameters)
        require(
            not choices or choices[0] in shared or isinstance(source, Mapping),
            "data.source has splits of its own: set data.splits, such as "
            "{train: {train: true}, test: {train: false}} or {train: {split: train}, test: {split: test}}",
        )
    if not isinstance(source, Mapping):
        require(not stated, "data.splits: give each split's arguments, or a source that is a dict of data sets")
        return {"the data set": source}
    names = list(map(str, stated)) or choose_splits("data.source", list(map(str, source)))
    for name in names:
        require(name in source, f"data.splits: the source has no split {name!r}, but {listed(source)}")
    require(len({id(source[name]) for name in names}) == len(names), "train and test are the same data set")
    summary.leave_out("the splits", source, names)
    return {name: source[name] for name in names}


def _make(create: Any, arguments: dict[str, Any]) -> Any:
    try:
        return create(**arguments)
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(f"data.source failed with the arguments {listed(arguments)}: {error}") from error


class _Reader:
    """Reads the training split and then any test split, and collects their class names."""

    class_names: dict[int, str] | None = None
    has_pictures = False
    is_grey = True
    """Whether one channel is enough for the model and for every sample so far."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.fields: Any = reading.fields
        self.size = (reading.image_size, reading.image_size) if reading.image_size else None
        if reading.like and len(shape := reading.like.raw_shape) == 3:
            self.size, self.is_grey = (shape[2], shape[1]), shape[0] == 1

    def read(self, name: str, dataset: Any) -> Part:
        has_rows = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        require(
            (has_rows or isinstance(dataset, Iterable)) and not isinstance(dataset, DataLoader | Mapping),
            f"{name} is a {type(dataset).__name__}, not a Dataset with __len__ and __getitem__, or with __iter__. "
            "If it is a DataLoader, give its dataset. Pass a benchmark as data.benchmark",
        )
        read = self._by_row if has_rows and hasattr(dataset, "__getitem__") else self._in_one_pass
        x, labels = read(name, dataset)
        kinds = {(np.shape(label), isinstance(label, str | bytes)) for label in labels}
        require(len(kinds) == 1, f"{name} must give each sample one whole number or string. {SEVERAL_LABELS}")
        y = np.array(labels)
        if y.dtype.kind in "iuf" and y.size == len(y):
            y = self._numbered_as_first(dataset, y.ravel().tolist())
        return Part(name, x, y)

    def _by_row(self, name: str, dataset: Any) -> tuple[np.ndarray, list[Any]]:
        def row(number: int) -> Pair:
            return self._pair(dataset[number])

        require(
            not len(dataset) or all_equal(row(0)[0].tobytes() for _ in range(9)),
            f"{name} changes its samples at random, and would be read only once: "
            "take the random transforms out, and use data.augment",
        )
        return read_rows(name, len(dataset), row)

    def _in_one_pass(self, name: str, dataset: Any) -> tuple[np.ndarray, list[Any]]:
        pairs, room = [], max(storage.memory_budget(), LEAST_ROOM)
        for x, label in map(self._pair, dataset):
            pairs.append((x, label))
            room -= x.nbytes + SAMPLE_OVERHEAD
            require(room > 0, f"{name} is endless or too large to hold: end it, or raise CL_REPLAY_MEMORY_MB")
        return read_rows(name, len(pairs), pairs.__getitem__)

    def _pair(self, sample: Any) -> Pair:
        self.fields = self.fields or _find_fields(sample)
        try:
            x, label = (sample[field] for field in self.fields)
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"data.fields: a sample has no {listed(self.fields)}") from error
        # A copy, since the data set may fill the same array again.
        return self._as_array(x).copy(), label.tolist() if hasattr(label, "tolist") else label

    def _as_array(self, x: Any) -> np.ndarray:
        if isinstance(x, Image.Image):
            self.has_pictures = True
            self.is_grey &= is_grey(x)
            pixels = as_pixels(x, "I;16" if x.mode.startswith("I;16") else "RGB", self.size)
            return np.atleast_3d(pixels).transpose(2, 0, 1)
        require(self.reading.like or not self.size, "data.image_size is for pictures, and the source gives arrays")
        array = as_array("data.source", x)
        self.is_grey &= len(array) == 1
        return array

    def _numbered_as_first(self, dataset: Any, labels: list[Any]) -> np.ndarray:
        """Renumbers the labels to match the first split that was read.

        Two `ImageFolder`s number their classes differently if one of them lacks a class.
        """
        names = class_names(dataset, self.fields[1], dict(enumerate(labels)))
        if self.class_names is None:
            self.class_names = names
        elif not are_numbered_alike(self.class_names, names):
            label_of = {name: label for label, name in self.class_names.items()}
            labels = [label_of.get(names.get(label, "")) for label in labels]
            require(
                None not in labels and len(label_of) == len(self.class_names),
                "the two splits number their classes differently, and their names do not match either",
            )
        return np.array(labels)


def _find_fields(sample: Any) -> Sequence[int | str]:
    if isinstance(sample, Mapping):
        labels = [key for key in sample if str(key).lower() in (*PARTS["y"], "class")]
        require(
            len(sample) == 2 and len(labels) == 1,
            f"a sample has the fields {listed(sample)}: set data.fields to [INPUT, LABEL]",
        )
        return [*(sample.keys() - labels), *labels]
    require(
        isinstance(sample, tuple | list) and len(sample) == 2,
        "a sample must be (input, label). If it has more parts, set data.fields, such as [0, 1]. "
        "Wrap whole arrays in a TensorDataset",
    )
    return [0, 1]
