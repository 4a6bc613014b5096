"""Reads a file that is not the run's own data, such as `--input`, into samples that a trained model takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from more_itertools import partition

from cl_replay.data.augment import pad
from cl_replay.data.layout import Layout
from cl_replay.data.loading import load_source
from cl_replay.data.readers.arrays import as_samples
from cl_replay.data.readers.folder_layout import files_below, is_image
from cl_replay.data.readers.image_folder import read_unlabelled
from cl_replay.data.readers.numpy_files import read_samples
from cl_replay.data.readers.reading import Reading
from cl_replay.data.summary import Summary
from cl_replay.data.tables.finding import is_table
from cl_replay.data.transforms import transforms_of
from cl_replay.errors import listed, require

OF_ANY_FILE = ("id", "text", "image", "categories", "separator", "decimal", "lazy")
"""The data settings of a run that also apply when its model reads another file."""


@dataclass
class Inputs:
    x: Any
    warnings: list[str]
    shown: dict[str, Any] = field(default_factory=dict)
    """The columns that tell a user which sample is which, such as a row number or a file name."""
    labels: list[str] = field(default_factory=list)


def read_inputs(layout: Layout, settings: dict[str, Any], path: Path, is_labelled: bool = False) -> Inputs:
    """Reads `path` for the model that has this `layout` and these data `settings`.

    If the file or folder has a test split, only that split is returned.
    """
    require(path.exists(), f"there is no file or folder at {path}")
    inherited: dict[str, Any] = {name: settings.get(name) for name in OF_ANY_FILE}
    reading = Reading(
        **inherited,
        source=str(path.absolute()),
        label=settings.get("label") if is_labelled else None,
        test_transform=transforms_of(layout.test_transform, "test_transform"),
        like=layout,
        encoding=layout.encoding,
    )
    if is_labelled or layout.encoding or is_table(path):
        require(
            reading.label or not (is_labelled and is_table(path)),
            "say which column holds the classes: set data.label",
        )
        found = _from_source(reading)
    elif path.is_dir() or is_image(path):
        found = _from_images(path, reading)
    else:
        found = Inputs(as_samples({str(path): read_samples(path)}, layout, Summary()), [])
    found.x = pad(found.x, settings.get("pad_to"))
    found.shown["sample"] = range(len(found.x))
    found.warnings += layout.check(f"the input {path}", [found.x])
    return found


def _from_source(reading: Reading) -> Inputs:
    source = load_source(reading)
    rows = (source.is_test == source.is_test.any()).nonzero().flatten()
    x, y = source.samples(rows, reading.encoding)
    if reading.encoding:
        source.x.remark(reading.encoding, is_for_training=False)
    shown = {name: column.gather(rows.numpy()).to_list() for name, column in source.shown.items()}
    labels = [source.names[label] for label in y.tolist()]
    return Inputs(x, source.summary.warnings + source.summary.remarks(), shown, labels)


def _from_images(path: Path, reading: Reading) -> Inputs:
    others, images = map(list, partition(is_image, files_below(path) if path.is_dir() else [path]))
    require(images, f"{path} holds no images")
    warnings = [f"left out: the files {listed(file.name for file in others)}"] if others else []
    return Inputs(read_unlabelled(images, reading), warnings, {"file": list(map(str, images))})
