"""Samples from outside a run's own data, read as its model takes them."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from cl_replay.data import storage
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
from cl_replay.errors import require
from cl_replay.settings.description import from_settings

OF_ANY_FILE = ("label", "id", "text", "image", "categories", "separator", "decimal", "lazy")
"""The settings of a run's data that hold for other files too."""


@dataclass
class Inputs:
    x: Any
    warnings: list[str]
    shown: dict[str, list[Any]] = field(default_factory=dict)
    """The columns that tell a user which sample is which."""
    labels: list[str] = field(default_factory=list)

    def only(self, stays: list[bool]) -> "Inputs":
        shown = {
            name: list(compress(own, stays)) for name, own in ({"sample": range(len(stays))} | self.shown).items()
        }
        x = storage.select(self.x, torch.arange(len(stays))[stays])
        return Inputs(x, self.warnings, shown, list(compress(self.labels, stays)))


def read_inputs(layout: Layout, settings: dict[str, Any], path: Path, is_labelled: bool = False) -> Inputs:
    """Of a source with a test split, only that split is read."""
    require(path.exists(), f"there is no file or folder at {path}")
    reading = replace(
        from_settings(Reading, {name: settings.get(name) for name in OF_ANY_FILE}),
        source=str(path.absolute()),
        test_transform=transforms_of(layout.test_transform, "test_transform"),
        like=layout,
        encoding=layout.encoding,
    )
    summary, shown, labels = Summary(), {}, []
    if is_labelled or layout.encoding or is_table(path):
        require(
            reading.label or not (is_labelled and is_table(path)), "say which column holds the classes: data.label"
        )
        source = load_source(reading if is_labelled else replace(reading, label=None))
        rows = (source.is_test == source.is_test.any()).nonzero().flatten()
        (x, y), summary = source.samples(rows, layout.encoding), source.summary
        if layout.encoding:
            source.x.remark(layout.encoding, is_for_training=False)
        labels = [source.names[label] for label in y.tolist()]
        shown = {name: own.gather(rows.numpy()).to_list() for name, own in source.shown.items()}
    elif path.is_dir() or is_image(path):
        files = files_below(path) if path.is_dir() else [path]
        images = list(filter(is_image, files))
        require(images, f"{path} holds no images")
        x, shown = read_unlabelled(images, reading, summary), {"file": list(map(str, images))}
        summary.leave_out("the files", (file.name for file in files), {file.name for file in images})
    else:
        [x], _ = as_samples({str(path): read_samples(path)}, None, layout)
    x = pad(x, settings.get("pad_to"))
    return Inputs(
        x, [*summary.warnings, *summary.remarks(), *layout.check(f"the input {path}", [x])], shown, labels
    )
