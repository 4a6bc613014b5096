"""Choosing the reader for a source, and making a `Source` of what it finds."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import fields
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from cl_replay.common.limits import MAX_CLASSES
from cl_replay.data.layout import Label
from cl_replay.data.readers.arrays import as_labels, as_names, as_samples
from cl_replay.data.readers.benchmark import read_benchmark
from cl_replay.data.readers.datasets import read_datasets
from cl_replay.data.readers.image_folder import read_images
from cl_replay.data.readers.image_lists import LIST_SUFFIXES
from cl_replay.data.readers.named import NAMES, known_name, read_named
from cl_replay.data.readers.numpy_files import read_npz
from cl_replay.data.readers.reading import USE_A_DATASET, Raw, Reading, splits_beside
from cl_replay.data.source import Source, form_of
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.tables.finding import is_table
from cl_replay.data.tables.serving import respellings
from cl_replay.data.tasks import Samples
from cl_replay.errors import listed, require

IMAGES = ("splits", "image_size", "lazy", "test_transform")
TABLES = (
    *("splits", "label", "ignore", "categories", "id", "separator", "decimal"),
    *("task_by", "task_period", "task_order", "date_format"),
)
SETTINGS = {
    "a benchmark": ("benchmark", "axes"),
    "a benchmark's function": ("benchmark", "benchmark_args", "axes"),
    "a data set that has a name": ("source", "axes"),
    "a Dataset": ("source", "splits", "axes", "fields", "image_size"),
    "an import path": ("source", "splits", "axes", "fields", "image_size", "source_args"),
    "an .npz file": ("source", "splits", "axes"),
    "a folder or a list of images": ("source", *IMAGES),
    "a folder for each task": ("source", *IMAGES, "task_by", "task_order"),
    "a table of images": ("source", *TABLES, *IMAGES, "image"),
    "a table of texts": ("source", *TABLES, "text"),
    "a table": ("source", *TABLES, "features"),
}
"""The kinds of source, each with the settings that it takes."""
READERS: dict[str, Callable[[Reading, Summary], Raw]] = {
    "a data set that has a name": read_named,
    "a Dataset": read_datasets,
    "an import path": read_datasets,
    "an .npz file": read_npz,
    "a folder or a list of images": read_images,
}


def kind_of(reading: Reading) -> str:
    """A key of `SETTINGS`. It reads nothing, and refuses any setting that would have no effect."""
    kind = _kind(reading)
    given = [each.name for each in fields(reading) if each.repr and getattr(reading, each.name) != each.default]
    # A trained model's settings come along even where the new data is of another kind.
    for name in {"lazy", "source_args"}.intersection(given) if reading.like else given:
        require(name in SETTINGS[kind], f"data.{name} has no meaning for {kind}: unset it")
    is_encoded = kind in ("a table", "a table of texts")
    if reading.like and reading.like.encoding:
        require(is_encoded, f"the model was trained on a table's columns, and {reading.source} is {kind}")
    elif reading.like:
        require(not is_encoded, "the model was not trained on a table's columns. For images, set data.image")
    return kind


def load_source(reading: Reading) -> Source:
    kind, summary = kind_of(reading), Summary(axes=reading.axes and reading.axes.upper())
    if reading.benchmark is not None:
        return read_benchmark(reading, summary)
    if kind in READERS:
        source = _from_arrays(READERS[kind](reading, summary), reading, summary)
    else:
        from cl_replay.data.tables.source import read_tables

        source = read_tables(reading, summary)
    require(
        len(source.names) > 1 or reading.like,
        f"the data has one class, {source.names[0]!r}, so any model is always right. {USE_A_DATASET}",
    )
    strangers = [
        source.names[y] for y in set(range(len(source.names))) - set(source.y[~source.is_test].unique().tolist())
    ]
    require(
        not strangers or reading.like,
        f"{reading.source}: the test set has classes that the training set lacks: {listed(strangers)}. "
        "If it is unlabelled, name another with data.splits",
    )
    if isinstance(reading.source, str) and len(summary.splits) == 1 and not reading.splits:
        summary.warnings += [
            f"{name} beside {reading.path.name} is not read. To test on it, give one source that holds both."
            for name in splits_beside(reading.path)
        ]
    return source


def _kind(reading: Reading) -> str:
    if reading.benchmark is not None:
        return "a benchmark's function" if isinstance(reading.benchmark, str) else "a benchmark"
    if not isinstance(reading.source, str):
        return "a Dataset"
    if known_name(reading.source):
        return "a data set that has a name"
    if not os.path.exists(path := reading.path):  # noqa: PTH110 (Path raises for a name that is too long)
        require(
            _is_import_path(reading.source),
            f"data.source: {reading.source!r} is not a file, a folder, an import path or one of {', '.join(NAMES)}",
        )
        return "an import path"
    if is_table(path, has_label=bool(reading.label)):
        return "a table of images" if reading.image else "a table of texts" if reading.text else "a table"
    if path.is_dir() and reading.task_by == "folder":
        return "a folder for each task"
    return (
        "a folder or a list of images" if path.is_dir() or path.suffix.lower() in LIST_SUFFIXES else "an .npz file"
    )


def _is_import_path(source: str) -> bool:
    package, *rest = parts = source.replace(":", ".").split(".")
    is_dotted = rest and all(map(str.isidentifier, parts)) and Path(source).suffix not in (".npz", ".csv", ".txt")
    return bool(is_dotted and (package == "__main__" or importlib.util.find_spec(package)))


def _from_arrays(raw: Raw, reading: Reading, summary: Summary) -> Source:
    where = reading.source if isinstance(reading.source, str) else "data.source"
    xs, summary.axes = [part.x for part in raw.parts], raw.axes or summary.axes
    if not reading.lazy:
        xs, summary.axes = as_samples({f"{where}: {x.name}": x.x for x in raw.parts}, summary.axes, reading.like)
    ys = [as_labels(f"{where}: {part.name}", part.y, len(part.x)) for part in raw.parts]
    unique, y = np.unique(np.concatenate(ys), return_inverse=True)
    require(len(unique) <= MAX_CLASSES, f"{where} has {len(unique):,} classes; the limit is {MAX_CLASSES:,}")
    classes = unique.tolist()
    require("" not in classes, f"{where}: some samples have an empty label")
    if classes[:2] == [-1, 0]:
        summary.notes.append("The label -1 counts as a class, unless data.class_order leaves it out.")
    names = _class_names(classes, raw.class_names, summary)
    if reading.like:
        known = respellings(dict.fromkeys(names, 1), set(chain(*reading.like.names)))
        names = [known.get(name, name) for name in names]
    for part in raw.parts:
        summary.add_split(part.name, len(part.x))
    x = Samples.joined([Samples(x, torch.empty(0)) for x in xs]).x
    source = Source(x, torch.from_numpy(y), classes, names, summary, form=form_of(x, names))
    source.fingerprint = fingerprint(chain(*source.halves()), str(classes))
    return source


def _class_names(labels: list[Label], given: dict | None, summary: Summary) -> list[str]:
    if given and isinstance(labels[0], int):
        from_zero = given.keys() == set(range(len(given)))
        if given.keys() >= set(labels):
            if from_zero and labels[0] > 0:
                summary.notes.append(f"Class names count from 0, so the label {labels[0]} is {given[labels[0]]}.")
            return as_names(map(given.get, labels))
        if from_zero and len(given) == len(labels):
            return as_names(map(given.get, sorted(given)))
        summary.left_out.append(f"{len(given)} class names, which do not fit the labels {listed(labels)}")
    return list(map(str, labels))
