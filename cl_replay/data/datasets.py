"""Any PyTorch `Dataset` as a source. It is read once, so its per-sample code stays out of the training loop."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from cl_replay.data import storage
from cl_replay.data.numpy_files import PARTS
from cl_replay.data.pictures import as_pixels, is_grey, upright_size
from cl_replay.data.reading import Raw, Reading, Split, choose_splits, listed
from cl_replay.errors import UsageError, require
from cl_replay.seeding import seeded
from cl_replay.settings import import_object


def read_datasets(source: Any, reading: Reading) -> Raw:
    """`source` is a data set, a dict of them by split, or the import path of what makes one of those."""
    with seeded(0, "data set"):
        named, unused = _by_split(source, reading)
        raw = Raw([], left_out=[f"the splits {listed(unused)}"] if unused else [])
        readers = [_Reader(name, dataset, reading) for name, dataset in named]
        raw.splits = [reader.read() for reader in readers]
    if any(reader.has_pictures for reader in readers):
        is_grey_set = all(
            r.all_grey if r.has_pictures else s.x.shape[1] == 1 for r, s in zip(readers, raw.splits, strict=True)
        )
        if is_grey_set and (reading.like is None or reading.like.shape[0] == 1):
            raw.splits = [split._replace(x=split.x[:, :1]) for split in raw.splits]
        raw.axes = "NCHW"
    names = [_class_names(reader.dataset, reader.fields[1]) for reader in readers]
    require(
        None in names or names[0] == names[-1],
        "the two splits number their classes differently: their lists of classes differ",
    )
    raw.class_names = None if names[0] is None else np.array(names[0])
    return raw


def _by_split(source: Any, reading: Reading) -> tuple[list[tuple[str, Any]], list[str]]:
    stated = {role: (reading.splits or {})[role] for role in ("train", "test") if role in (reading.splits or {})}
    if isinstance(source, str):
        create, shared = import_object("data.source", source), reading.source_args or {}
        require(callable(create), f"data.source: {source} is not a class or a function")
        if stated and all(isinstance(own, Mapping) for own in stated.values()):
            require(stated.get("test") != stated["train"], "data.splits gives train and test the same arguments")
            return [(role, _make(source, create, {**shared, **own})) for role, own in stated.items()], []
        made = _make(source, create, shared)
        chooses = [name for name in ("train", "split") if name in inspect.signature(create).parameters]
        chooses += ["split"] if hasattr(made, "split") and isinstance(made.split, str) else []
        if chooses and not isinstance(made, Mapping) and not shared.keys() & {"train", "split"}:
            values = ("true", "false") if chooses[0] == "train" else ("train", "test")
            example = f"{{train: {{{chooses[0]}: {values[0]}}}, test: {{{chooses[0]}: {values[1]}}}}}"
            raise UsageError(f"{source} has splits of its own: set data.splits, such as {example}")
        source = made
    if not isinstance(source, Mapping):
        require(not stated, "data.splits: give each split's arguments, or a source that is a dict of data sets")
        return [("the data set", source)], []
    names = [str(name) for name in stated.values()] or choose_splits("data.source", list(map(str, source)))
    for name in names:
        require(name in source, f"data.splits: the source has no split {name!r}, but {listed(source)}")
    require(len({id(source[name]) for name in names}) == len(names), "train and test are the same data set")
    return [(name, source[name]) for name in names], [name for name in source if name not in names]


def _make(path: str, create: Any, arguments: dict[str, Any]) -> Any:
    try:
        return create(**arguments)
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(f"data.source: {path} failed with the arguments {listed(arguments)}: {error}") from error


class _Reader:
    def __init__(self, name: str, dataset: Any, reading: Reading) -> None:
        require(not isinstance(dataset, DataLoader), f"{name} is a DataLoader: give its dataset")
        require(not hasattr(dataset, "train_stream"), "the source is a benchmark: pass it as benchmark=")
        is_arrays = isinstance(dataset, tuple) and all(hasattr(part, "shape") for part in dataset)
        require(not is_arrays, f"{name} is a tuple of arrays: wrap them in a TensorDataset")
        by_index = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
        require(hasattr(dataset, "__getitem__" if by_index else "__iter__"), f"{name} is not a Dataset")
        self.name, self.dataset, self.side = name, dataset, reading.image_size
        self.size = (self.side, self.side) if self.side else None
        if reading.like and len(reading.like.shape) == 3:
            self.size = reading.like.shape[2], reading.like.shape[1]
        self.samples = dataset if by_index else list(dataset)
        require(len(self.samples), f"{name} has no samples")
        first = self.samples[0]
        self.fields = reading.fields or _find_fields(name, first)
        self.has_pictures, self.all_grey = isinstance(self._pair(first)[0], Image.Image), True
        require(
            self.has_pictures or self.side is None or reading.like,
            f"data.image_size is for pictures, and {name} gives arrays",
        )

    def read(self) -> Split:
        first, labels = self._input(0), []
        require(
            all(np.array_equal(first, self._input(0), equal_nan=True) for _ in range(8)),
            f"{self.name} changes its samples at random, and would be read only once: "
            "take the random transforms out, and use data.augment",
        )
        x = storage.allocate([len(self.samples), *first.shape], first.dtype)
        for row, (own, label) in enumerate(self._pairs()):
            if own.shape != first.shape:
                remedy = "set data.image_size" if self.has_pictures else "resize them in the data set"
                raise UsageError(f"{self.name} has samples of shapes {first.shape} and {own.shape}: {remedy}")
            if not np.can_cast(own.dtype, x.dtype):
                x = x.astype(np.promote_types(own.dtype, x.dtype))
            x[row] = own
            labels.append(label.tolist() if hasattr(label, "tolist") else label)
        kinds = {(np.shape(label), isinstance(label, str | bytes)) for label in labels}
        require(len(kinds) == 1, f"{self.name} must give each sample one label, a whole number or a string")
        return Split(self.name, x, np.array(labels), f"the inputs of {self.name}", f"the labels of {self.name}")

    def _pairs(self) -> Iterator[tuple[np.ndarray, Any]]:
        for row in range(len(self.samples)):
            x, label = self._pair(self.samples[row])
            yield self._as_array(x), label

    def _input(self, row: int) -> np.ndarray:
        return self._as_array(self._pair(self.samples[row])[0])

    def _pair(self, sample: Any) -> tuple[Any, Any]:
        try:
            return sample[self.fields[0]], sample[self.fields[1]]
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"data.fields: a sample of {self.name} has no {listed(self.fields)}") from error

    def _as_array(self, x: Any) -> np.ndarray:
        if isinstance(x, Image.Image):
            self.all_grey = self.all_grey and is_grey(x)
            size = self.size or upright_size(x)
            pixels = as_pixels(x, "I;16" if x.mode.startswith("I;16") else "RGB", size)
            return np.atleast_3d(pixels).transpose(2, 0, 1)
        if isinstance(x, torch.Tensor):
            x = x.detach().cpu().float() if x.dtype == torch.bfloat16 else x.detach().cpu()
        problem = f"an input of {self.name} must be one picture or array of numbers, not this {type(x).__name__}"
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise UsageError(problem) from error
        require(array.dtype.kind in "buif" and array.ndim, problem)
        return array


def _class_names(dataset: Any, field: int | str) -> list[str] | None:
    """As torchvision and Hugging Face give them, also through PyTorch's wrappers."""
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset, field)
    if isinstance(dataset, ConcatDataset):
        first, *others = (_class_names(part, field) for part in dataset.datasets)
        agree = all(None in (first, other) or first == other for other in others)
        require(agree, "the parts of a ConcatDataset list different classes, so one label would stand for several")
        return first if None not in others else None
    features = getattr(dataset, "features", None)
    label = features.get(field) if isinstance(features, Mapping) else None
    names = getattr(label, "names", None) or getattr(dataset, "classes", None)
    # With a target transform, a label is no longer a position among them.
    if isinstance(names, list | tuple | np.ndarray) and not getattr(dataset, "target_transform", None):
        return [str(name) for name in names]
    return None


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
        f"a sample of {name} must be (input, label), not a {type(sample).__name__}",
    )
    require(len(sample) == 2, f"a sample of {name} has {len(sample)} parts: set data.fields, such as [0, 1]")
    return [0, 1]
