"""Finding the test sets of a run's earlier tasks again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class TestSet(NamedTuple):
    samples: Samples
    ids: list[str] | None = None

    def where(self, stays: Tensor) -> "TestSet":
        return TestSet(self.samples.take(stays), self.ids and list(compress(self.ids, stays.tolist())))


def find_tests(increments: list[dict[str, Any]], layout: Layout, test_transform: Any) -> dict[int, TestSet]:
    """For each task whose test set can still be read, exactly as it was."""
    tests, first = {}, 0
    for increment in increments:
        checksums = dict(enumerate(increment["tests"], first))
        source = OldSource(increment["settings"], increment["test_split"], list(checksums), layout, test_transform)
        first += len(checksums)
        for reading in (
            source.whole(),
            source.test_table() if source.settings.get("label") else source.test_files(),
        ):
            with suppress(UsageError, OSError):
                for task, test in reading:
                    # A stored checksum may be of the inputs alone.
                    if checksums[task] in (fingerprint(test.samples), fingerprint([test.samples.x])):
                        tests[task] = test
            if checksums.keys() <= tests.keys():
                break
    return tests


def stream_arguments(settings: dict[str, Any], test_transform: Any) -> dict[str, Any]:
    """From stored settings, for a stream that is only read. Its transforms may have been objects."""
    arguments = rebuild({name: value for name, value in settings.items() if name not in SETTINGS}, "data")
    if settings.get("test_transform"):
        arguments["test_transform"] = test_transform
    return arguments


@dataclass
class OldSource:
    """The source of some earlier `tasks`. Each way to read it gives those tasks with their test sets."""

    settings: dict[str, Any]
    test_split: str
    tasks: list[int]
    layout: Layout
    test_transform: Any

    def whole(self) -> Iterator[tuple[int, TestSet]]:
        layout, stream = self.layout, TaskStream(**stream_arguments(self.settings, self.test_transform))
        stream.encoding = layout.encoding
        if first := self.tasks[0]:
            stream.follow(replace(layout, retired=None), first)
        for task, found in zip(self.tasks, stream.clean_tasks()[0], strict=False):
            if found.classes == layout.classes[task]:
                test = stream.corrupted(found, task - first).test
                yield task, TestSet(test.relabelled(layout.outputs[task]), found.test_ids)

    def test_files(self) -> Iterator[tuple[int, TestSet]]:
        """For when the training folder or arrays have been deleted."""
        layout, settings = self.layout, self.settings
        if not isinstance(settings.get("source"), str):
            return
        source = Path(settings["source"])
        if source.suffix.lower() in LIST_SUFFIXES:
            source = source.parent
        if not source.exists():
            return
        reading = Reading(
            settings.get("image_size"),
            {"train": self.test_split if source.is_dir() else self.test_split.split(", ")},
            settings.get("axes"),
            like=layout.sample_form(),
            lazy=settings.get("lazy"),
            test_transform=Transforms(self.test_transform, "data.test_transform")
            if layout.test_transform
            else None,
        )
        x, labels = load_split(str(source), reading)
        x = pad(x, settings.get("pad_to"))
        for task in self.tasks:
            yield task, _select(x, map(str, labels), map(str, layout.classes[task]), layout.outputs[task])

    def test_table(self) -> Iterator[tuple[int, TestSet]]:
        """For when the table of training rows has been deleted."""
        from cl_replay.data.tables.source import task_values

        layout, settings = self.layout, self.settings
        source, name = Path(settings["source"]), (settings.get("splits") or {}).get("test", self.test_split)
        found = read_table(layout, settings, (source.parent if source.suffix else source) / name, is_labelled=True)
        columns = TableSettings.of(settings)
        ids = found.table.words(columns.id).to_list() if columns.id else None
        names = task_values(found.table, columns).to_list() if columns.task_by else repeat(None)
        for task in self.tasks:
            name = layout.task_names and layout.task_names[task]
            labels = (label if its == name else None for label, its in zip(found.labels, names, strict=False))
            yield task, _select(found.x, labels, layout.names[task], layout.outputs[task], ids)


def _select(x: Any, labels: Iterable[Any], classes: Iterable[str], outputs: list[int], ids: Any = None) -> TestSet:
    """The samples of these classes, with their outputs as labels."""
    output_of = dict(zip(classes, outputs, strict=True))
    y = torch.tensor([output_of.get(label, -1) for label in labels])
    return TestSet(Samples(x, y), ids).where(y >= 0)
