"""Chooses the reader for a source, and runs it."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import fields
from itertools import compress
from pathlib import Path

from cl_replay.data.readers.benchmark import read_benchmark
from cl_replay.data.readers.datasets import read_datasets
from cl_replay.data.readers.image_folder import read_images
from cl_replay.data.readers.image_lists import LIST_SUFFIXES
from cl_replay.data.readers.named import NAMES, known_name, read_named
from cl_replay.data.readers.numpy_files import read_npz
from cl_replay.data.readers.reading import USE_A_DATASET, Reading
from cl_replay.data.source import Source
from cl_replay.data.summary import Summary
from cl_replay.data.tables.finding import is_table
from cl_replay.errors import listed, require

IMAGES = ("splits", "image_size", "lazy", "test_transform")
TABLES = (
    *("splits", "label", "ignore", "categories", "id", "separator", "decimal"),
    *("task_by", "task_period", "task_order", "date_format"),
)
DATASETS = ("splits", "axes", "fields", "image_size")


def _read_tables(reading: Reading, summary: Summary) -> Source:
    from cl_replay.data.tables.source import read_tables  # Here, since Polars is slow to import.

    return read_tables(reading, summary)


KINDS: dict[str, tuple[Callable[[Reading, Summary], Source], tuple[str, ...]]] = {
    "a benchmark": (read_benchmark, ("benchmark", "axes")),
    "a benchmark's function": (read_benchmark, ("benchmark", "benchmark_args", "axes")),
    "a data set that has a name": (read_named, ("source", "axes")),
    "a Dataset": (read_datasets, ("source", *DATASETS)),
    "an import path": (read_datasets, ("source", *DATASETS, "source_args")),
    "an .npz file": (read_npz, ("source", "splits", "axes")),
    "a folder or a list of images": (read_images, ("source", *IMAGES)),
    "a folder for each task": (_read_tables, ("source", *IMAGES, "task_by", "task_order")),
    "a table of images": (_read_tables, ("source", *TABLES, *IMAGES, "image")),
    "a table of texts": (_read_tables, ("source", *TABLES, "text")),
    "a table": (_read_tables, ("source", *TABLES, "features")),
}
"""The kinds of source, each with its reader and the settings that it takes."""


def kind_of(reading: Reading) -> str:
    """Returns the source's key in `KINDS`, without reading it. Refuses any setting that would have no effect."""
    kind = _kind(reading)
    given = [each.name for each in fields(reading) if each.repr and getattr(reading, each.name) != each.default]
    # A trained model's settings come along even where the new data is of another kind.
    for name in {"lazy", "source_args"}.intersection(given) if reading.like else given:
        require(name in KINDS[kind][1], f"data.{name} has no meaning for {kind}: unset it")
    require(
        not reading.like or bool(reading.like.encoding) == (kind in ("a table", "a table of texts")),
        f"{reading.source} is {kind}, and the model was trained on another kind of data. "
        "For a table of images, set data.image",
    )
    return kind


def load_source(reading: Reading) -> Source:
    """Reads the source. Refuses one that has a single class, or test classes that it has no training rows of."""
    read, _ = KINDS[kind_of(reading)]
    source = read(reading, Summary(axes=reading.axes and reading.axes.upper()))
    if not reading.like and reading.benchmark is None:
        require(
            len(source.names) > 1,
            f"the data has one class, {source.names[0]!r}, so any model is always right. {USE_A_DATASET}",
        )
        untrained = source.y[~source.is_test].bincount(minlength=len(source.names)) == 0
        require(
            not untrained.any(),
            f"{reading.source}: the test set has classes that the training set lacks: "
            f"{listed(compress(source.names, untrained))}. If it is unlabelled, name another with data.splits",
        )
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
        kind = "a table of images" if reading.image else "a table of texts" if reading.text else "a table"
    elif path.is_dir() and reading.task_by == "folder":
        kind = "a folder for each task"
    elif path.is_dir() or path.suffix.lower() in LIST_SUFFIXES:
        kind = "a folder or a list of images"
    else:
        return "an .npz file"
    require(path.is_dir() or not reading.splits, f"with data.splits, give the folder of {path.name} as data.source")
    return kind


def _is_import_path(source: str) -> bool:
    package, *rest = parts = source.replace(":", ".").split(".")
    is_dotted = rest and all(map(str.isidentifier, parts)) and Path(source).suffix not in (".npz", ".csv", ".txt")
    return bool(is_dotted and (package == "__main__" or importlib.util.find_spec(package)))
