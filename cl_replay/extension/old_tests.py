"""Finding the test sets of a run's earlier tasks again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from cl_replay.data.augment import pad
from cl_replay.data.inputs import read_table
from cl_replay.data.layout import Layout
from cl_replay.data.readers.image_lists import LIST_SUFFIXES
from cl_replay.data.readers.reading import Reading
from cl_replay.data.sources import load_split
from cl_replay.data.stream import fingerprint
from cl_replay.data.tables.settings import TableSettings
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.data.transforms import SETTINGS, Transforms
from cl_replay.errors import UsageError
from cl_replay.settings.description import rebuild

TestSet = tuple[Samples, list[str] | None]
"""With its rows' ids, if they have any."""


def find_tests(increments: list[dict[str, Any]], layout: Layout, test_transform: Any) -> list[TestSet | None]:
    """For each task its test set, if exactly that one can still be read."""
    tests: list[TestSet | None] = []
    for increment in increments:
        first, checksums = len(tests), increment["tests"]
        found: list[TestSet | None] = [None] * len(checksums)
        for read in (_from_whole_source, _from_test_split, _from_test_table):
            with suppress(UsageError, OSError):
                for number, (test, ids) in enumerate(
                    read(increment, layout, first, test_transform) if None in found else ()
                ):
                    # A stored checksum may be of the inputs alone.
                    if checksums[number] in (fingerprint(test), fingerprint([test.x])):
                        found[number] = test, ids
        tests += found
    return tests


def stream_arguments(settings: dict[str, Any], test_transform: Any) -> dict[str, Any]:
    """From stored settings, for a stream that is only read. Its transforms may have been objects."""
    arguments = rebuild({name: value for name, value in settings.items() if name not in SETTINGS}, "data")
    return arguments | ({"test_transform": test_transform} if settings.get("test_transform") else {})


def _from_whole_source(increment: dict[str, Any], layout: Layout, first: int, transform: Any) -> Iterator[TestSet]:
    stream = TaskStream(**stream_arguments(increment["settings"], transform))
    stream.encoding = layout.encoding
    if first:
        stream.follow(replace(layout, retired=None), first)
    for number, task in enumerate(stream.clean_tasks()[0][: len(increment["tests"])]):
        test = stream.corrupted(task, number).test
        is_same = task.classes == layout.classes[first + number]
        test = test.relabelled(layout.outputs[first + number]) if is_same else Samples(test.x[:0], test.y[:0])
        yield test, task.test_ids


def _from_test_split(increment: dict[str, Any], layout: Layout, first: int, transform: Any) -> Iterator[TestSet]:
    """For when the training folder or arrays have been deleted."""
    settings, name = increment["settings"], increment["test_split"]
    source = settings.get("source")
    if isinstance(source, str) and Path(source).suffix.lower() in LIST_SUFFIXES:
        source = str(Path(source).parent)
    if not isinstance(source, str) or not Path(source).exists() or settings.get("label"):
        return
    splits = {"train": name if Path(source).is_dir() else name.split(", ")}
    reading = Reading(settings.get("image_size"), splits, settings.get("axes"), like=layout.sample_form())
    own_transform = Transforms(transform, "data.test_transform") if layout.test_transform else None
    x, labels = load_split(source, replace(reading, lazy=settings.get("lazy"), test_transform=own_transform))
    for task in range(first, first + len(increment["tests"])):
        output_of = dict(zip(map(str, layout.classes[task]), layout.outputs[task], strict=True))
        y = torch.tensor([output_of.get(str(label), -1) for label in labels])
        own = Samples(x, y).take(y >= 0) if (y >= 0).any() else None
        yield Samples(pad(own.x, settings.get("pad_to")), own.y) if own else Samples(x[:0], y[:0]), None


def _from_test_table(increment: dict[str, Any], layout: Layout, first: int, transform: Any) -> Iterator[TestSet]:
    """For when the table of training rows has been deleted."""
    settings = increment["settings"]
    if not settings.get("label"):
        return
    from cl_replay.data.tables.source import task_values

    source, name = Path(settings["source"]), (settings.get("splits") or {}).get("test", increment["test_split"])
    found = read_table(layout, settings, (source.parent if source.suffix else source) / name, is_labelled=True)
    by_column = TableSettings.of(settings)
    ids = found.table.words(by_column.id).to_list() if by_column.id else None
    names = task_values(found.table, by_column).to_list() if by_column.task_by else [None] * len(found.labels)
    for task in range(first, first + len(increment["tests"])):
        output_of = dict(zip(layout.names[task], layout.outputs[task], strict=True))
        own = layout.task_names[task] if layout.task_names else None
        y = torch.tensor(
            [output_of.get(x, -1) if name == own else -1 for x, name in zip(found.labels, names, strict=True)]
        )
        yield Samples(found.x, y).take(y >= 0), ids and list(compress(ids, (y >= 0).tolist()))
