"""Any PyTorch `Dataset` as a source. It is read once, so its per-sample code stays out of the training loop."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from cl_replay.common.seeding import seeded
from cl_replay.data import storage
from cl_replay.data.readers.arrays import SEVERAL_LABELS, as_array
from cl_replay.data.readers.dataset_names import are_numbered_alike, class_names
from cl_replay.data.readers.numpy_files import PARTS
from cl_replay.data.readers.pictures import as_pixels, is_grey
from cl_replay.data.readers.reading import ROLES, Raw, Reading, Split, choose_splits, listed
from cl_replay.errors import UsageError, require
from cl_replay.settings.description import import_object

LEAST_ROOM = 2**30
"""The bytes that an iterable data set may always fill."""
SAMPLE_OVERHEAD = 1024


def read_datasets(source: Any, reading: Reading) -> Raw:
    """`source` is a data set, a dict of them by split, or the import path of what makes one of those."""
    with seeded(0, "data set"):
        named, unused = _by_split(source, reading)
        raw = Raw([], left_out=[f"the splits {listed(unused)}"] if unused else [])
        readers = [_Reader(name, dataset, reading) for name, dataset in named.items()]
        raw.splits = [reader.read() for reader in readers]
    if any(reader.has_pictures for reader in readers):
        if all(reader.all_grey for reader in readers) and (reading.like is None or reading.like.shape[0] == 1):
            raw.splits = [split._replace(x=split.x[:, :1]) for split in raw.splits]
        raw.axes = "NCHW"
    _name_classes(raw, readers)
    if len(readers) == 1 and not reading.splits:
        raw.notes.append("If the data set has a test split of its own, give it by data.splits or in a dict.")
    raw.warnings += [
        f"Each pass over {reader.name} differs, and only the first is kept." for reader in readers if reader.varies
    ]
    return raw


def _name_classes(raw: Raw, readers: list["_Reader"]) -> None:
    if any(split.y.dtype.kind not in "iuf" or split.y.size != len(split.y) for split in raw.splits):
        return
    names = [
        class_names(reader.dataset, reader.fields[1], dict(enumerate(split.y.ravel().tolist())))
        for reader, split in zip(readers, raw.splits, strict=True)
    ]
    raw.class_names, test = names[0], raw.splits[-1]
    if not are_numbered_alike(names[0], names[-1]):
        # As two ImageFolders do, if a class has no test photos.
        label_of = {name: label for label, name in names[0].items()}
        labels = [label_of.get(names[-1].get(label, "")) for label in test.y.ravel().tolist()]
        require(
            None not in labels and len(label_of) == len(names[0]),
            "the two splits number their classes differently, and their names do not match either",
        )
        raw.splits[-1] = test._replace(y=np.array(labels))
        raw.notes.append("The two splits number their classes differently, so they are matched by name.")


def _by_split(source: Any, reading: Reading) -> tuple[dict[str, Any], list[str]]:
    """Returns the data sets to train and to test on by their names, and the names of any others."""
    stated = reading.stated
    require(isinstance(source, str) or not reading.source_args, "data.source_args is for an import path")
    if isinstance(source, str):
        create, shared = import_object("data.source", source), reading.source_args or {}
        require(callable(create), f"data.source: {source} is not a class or a function")
        if stated and all(isinstance(own, Mapping) for own in stated):
            require(stated[0] not in stated[1:], "data.splits gives train and test the same arguments")
            return {
                role: _make(source, create, {**shared, **own}) for role, own in zip(ROLES, stated, strict=False)
            }, []
        made = _make(source, create, shared)
        choices = {"train", "split"}
        has_splits = choices & {*inspect.signature(create).parameters} or isinstance(
            getattr(made, "split", None), str
        )
        require(
            not has_splits or isinstance(made, Mapping) or choices & shared.keys(),
            f"{source} has splits of its own: set data.splits, such as "
            "{train: {train: true}, test: {train: false}} or {train: {split: train}, test: {split: test}}",
        )
        source = made
    if not isinstance(source, Mapping):
        require(not stated, "data.splits: give each split's arguments, or a source that is a dict of data sets")
        return {"the data set": source}, []
    names = list(map(str, stated)) or choose_splits("data.source", list(map(str, source)))
    for name in names:
        require(name in source, f"data.splits: the source has no split {name!r}, but {listed(source)}")
    require(len({id(source[name]) for name in names}) == len(names), "train and test are the same data set")
    return {name: source[name] for name in names}, [name for name in source if name not in names]


def _make(path: str, create: Any, arguments: dict[str, Any]) -> Any:
    try:
        return create(**arguments)
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(f"data.source: {path} failed with the arguments {listed(arguments)}: {error}") from error


class _Reader:
    def __init__(self, name: str, dataset: Any, reading: Reading) -> None:
        require(not isinstance(dataset, DataLoader), f"{name} is a DataLoader: give its dataset")
        require(not hasattr(dataset, "train_stream"), "the source is a benchmark: pass it as benchmark=")
        is_splits = isinstance(dataset, Mapping) and 0 not in dataset
        require(not is_splits, f"{name} is a dict of data sets: name its keys in data.splits")
        self.name, self.dataset = name, dataset
        self.size = (reading.image_size, reading.image_size) if reading.image_size else None
        if reading.like and len(reading.like.shape) == 3:
            self.size = reading.like.shape[2], reading.like.shape[1]
        self.fields: Sequence[int | str] = reading.fields or ()
        self.has_pictures, self.all_grey, self.varies = False, True, False
        if _has_rows(dataset):
            self._count, self._row = len(dataset), lambda row: self._pair(dataset[row])
        else:
            pairs = self._one_pass()
            self._count, self._row = len(pairs), pairs.__getitem__
        require(self._count, f"{name} has no samples")
        self._row(0)
        require(
            self.has_pictures or not self.size or reading.like,
            f"data.image_size is for pictures, and {name} gives arrays",
        )

    def read(self) -> Split:
        first, labels = self._row(0)[0].copy(), []
        require(
            all(np.array_equal(first, self._row(0)[0], equal_nan=True) for _ in range(8)),
            f"{self.name} changes its samples at random, and would be read only once: "
            "take the random transforms out, and use data.augment",
        )
        x = storage.allocate([self._count, *first.shape], first.dtype)
        for row in range(self._count):
            own, label = self._row(row)
            if own.shape != first.shape:
                remedy = "set data.image_size" if self.has_pictures else "resize them in the data set"
                raise UsageError(f"{self.name} has samples of shapes {first.shape} and {own.shape}: {remedy}")
            if not np.can_cast(own.dtype, x.dtype):
                x = x.astype(np.promote_types(own.dtype, x.dtype))
            x[row] = own
            labels.append(label)
        kinds = {(np.shape(label), isinstance(label, str | bytes)) for label in labels}
        require(len(kinds) == 1, f"{self.name} must give each sample one whole number or string. {SEVERAL_LABELS}")
        return Split(self.name, x, np.array(labels), f"the inputs of {self.name}", f"the labels of {self.name}")

    def _one_pass(self) -> list[tuple[np.ndarray, Any]]:
        is_iterable = getattr(type(self.dataset), "__iter__", None) not in (None, Iterable.__iter__)
        require(is_iterable, f"{self.name} is not a Dataset: it needs __len__ and __getitem__, or __iter__")
        pairs, room = [], max(storage.memory_budget(), LEAST_ROOM)
        for sample in self.dataset:
            x, label = self._pair(sample)
            pairs.append((x.copy(), label))  # The data set may fill the same array again.
            room -= x.nbytes + SAMPLE_OVERHEAD
            require(room > 0, f"{self.name} is endless or too large to hold: end it, or raise CL_REPLAY_MEMORY_MB")
        with seeded(1, "data set"):
            again = zip(pairs[:8], map(self._pair, self.dataset), strict=False)
            self.varies = any(not np.array_equal(x, own, equal_nan=True) for (x, _), (own, _) in again)
        return pairs

    def _pair(self, sample: Any) -> tuple[np.ndarray, Any]:
        self.fields = self.fields or _find_fields(self.name, sample)
        try:
            x, label = sample[self.fields[0]], sample[self.fields[1]]
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"data.fields: a sample of {self.name} has no {listed(self.fields)}") from error
        return self._as_array(x), label.tolist() if hasattr(label, "tolist") else label

    def _as_array(self, x: Any) -> np.ndarray:
        if isinstance(x, Image.Image):
            self.has_pictures, self.all_grey = True, self.all_grey and is_grey(x)
            pixels = as_pixels(x, "I;16" if x.mode.startswith("I;16") else "RGB", self.size)
            return np.atleast_3d(pixels).transpose(2, 0, 1)
        array = as_array(self.name, x)
        self.all_grey &= len(array) == 1
        return array


def _has_rows(dataset: Any) -> bool:
    """Whether its samples can be taken by number. Every `Dataset` inherits a `__getitem__` that only raises."""
    if isinstance(dataset, Subset):
        require(not isinstance(dataset.dataset, IterableDataset), "a Subset cannot pick from an IterableDataset")
    has_item = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
    return has_item and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _find_fields(name: str, sample: Any) -> Sequence[int | str]:
    if isinstance(sample, Mapping):
        labels = [key for key in sample if str(key).lower() in (*PARTS["y"], "class")]
        require(
            len(sample) == 2 and len(labels) == 1,
            f"a sample of {name} has the fields {listed(sample)}: set data.fields to [INPUT, LABEL]",
        )
        return [next(key for key in sample if key != labels[0]), labels[0]]
    require(
        isinstance(sample, tuple | list),
        f"a sample of {name} must be (input, label), not a {type(sample).__name__}. "
        "Wrap whole arrays in a TensorDataset",
    )
    require(len(sample) == 2, f"a sample of {name} has {len(sample)} parts: set data.fields, such as [0, 1]")
    return [0, 1]
