"""Builds a `Source` from samples that have one label each, as arrays, data sets and folders give them."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from cl_replay.common.limits import MAX_CLASSES
from cl_replay.data.layout import Label
from cl_replay.data.readers.arrays import as_labels, as_names, as_samples
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source, form_of
from cl_replay.data.stream import fingerprint
from cl_replay.data.summary import Summary
from cl_replay.data.tables.serving import respellings
from cl_replay.errors import listed, require


class Part(NamedTuple):
    """One split, as a reader found it."""

    name: str
    x: np.ndarray
    y: np.ndarray


def array_source(parts: list[Part], class_names: dict[int, str], reading: Reading, summary: Summary) -> Source:
    """`parts` has the training split, and then the test split if there is one."""
    where = reading.source if isinstance(reading.source, str) else "data.source"
    x = as_samples({f"{where}: {part.name}": part.x for part in parts}, reading.like, summary)
    labels = {part.name: as_labels(f"{where}: {part.name}", part.y, len(part.x)) for part in parts}
    return labelled_source(x, labels, class_names, reading, summary)


def labelled_source(
    x: Any, labels: dict[str, np.ndarray], class_names: dict[int, str], reading: Reading, summary: Summary
) -> Source:
    """`x` has the samples of all splits, and `labels` has each split's labels under its name."""
    distinct, y = np.unique(np.concatenate(list(labels.values())), return_inverse=True)
    classes = distinct.tolist()
    require(len(classes) <= MAX_CLASSES, f"the data has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    require("" not in classes, "some samples of data.source have no label")
    names = _names_of(classes, class_names, summary)
    usual = respellings(dict.fromkeys(names, 1), reading.known_classes)
    names = [usual.get(name, name) for name in names]
    for name, own in labels.items():
        summary.add_split(name, len(own))
    source = Source(x, torch.from_numpy(y), classes, names, summary, form=form_of(x, names))
    source.fingerprint = fingerprint(chain(*source.halves()), str(classes))
    return source


def _names_of(labels: list[Label], given: dict[Any, str], summary: Summary) -> list[str]:
    """Returns each label's name. A list with one name for each class also fits labels that do not count from 0."""
    if given and isinstance(labels[0], int):
        keys = range(len(labels)) if given.keys() == set(range(len(labels))) else labels
        if given.keys() >= set(keys):
            return as_names(map(given.get, keys))
        summary.left_out.append(f"{len(given)} class names, which do not fit the labels {listed(labels)}")
    return list(map(str, labels))
