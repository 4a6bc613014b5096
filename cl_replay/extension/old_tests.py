"""Finding the test sets of a run's earlier tasks again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle
from typing import Any

import torch

from cl_replay.checkpoints.stored_memory import StoredMemory
from cl_replay.data.layout import Layout
from cl_replay.data.loading import load_source
from cl_replay.data.stream import fingerprint
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.data.transforms import SETTINGS
from cl_replay.errors import UsageError
from cl_replay.settings.description import rebuild


def find_tests(kept: StoredMemory, layout: Layout, test_transform: Any) -> dict[int, Samples]:
    """Returns the test set of each earlier task whose files can still be read and have not changed."""
    tests, first = {}, 0
    for increment in kept.increments:
        checksums = dict(enumerate(increment["tests"], first))
        for read in (_by_the_same_split, _from_the_test_split):
            with suppress(UsageError, OSError):
                stream = TaskStream(**stream_arguments(increment["settings"], test_transform))
                stream.follow(layout, first, kept.seen)
                for task, test in zip(checksums, read(stream, layout, increment["test_split"]), strict=False):
                    if widths := layout.widths:  # Later runs may have added inputs.
                        test.x = test.x[:, : widths[max(checksums)]].contiguous()
                    # A stored checksum may be of the inputs alone.
                    if checksums[task] in (fingerprint(test), fingerprint([test.x])):
                        tests[task] = test
            if checksums.keys() <= tests.keys():
                break
        first += len(checksums)
    return tests


def stream_arguments(settings: dict[str, Any], test_transform: Any) -> dict[str, Any]:
    """Returns the arguments that rebuild a stream from its stored settings, only to read it.

    Transforms may have been objects, which are not stored. So `augment` is dropped, and `test_transform` is passed
    in.
    """
    arguments = rebuild({name: value for name, value in settings.items() if name not in SETTINGS}, "data")
    if settings.get("test_transform"):
        arguments["test_transform"] = test_transform
    return arguments


def _by_the_same_split(stream: TaskStream, layout: Layout, test_split: str) -> Iterator[Samples]:
    """Reads the whole source again, and divides it as the earlier run did."""
    if not stream.split.first_task:
        stream.reading = replace(stream.reading, like=None)
    source = stream.read()
    tasks = stream.divide(source)
    tests = stream.samples(source, tasks, [task.test for task in tasks])
    for task, test, own in zip(count(stream.split.first_task), tests, cycle(tasks)):
        if [source.classes[label] for label in own.classes] != layout.classes[task]:
            return
        yield stream.preparation.finished(test, task - stream.split.first_task, layout.outputs[task], is_test=True)


def _from_the_test_split(stream: TaskStream, layout: Layout, test_split: str) -> Iterator[Samples]:
    """Reads the test split alone. This still works when the training split has been deleted."""
    if not isinstance(stream.reading.source, str):
        return
    path = stream.reading.path
    is_archive = path.suffix == ".npz"
    splits = {"train": test_split.split(", ") if is_archive else test_split}
    folder = path if is_archive or path.is_dir() else path.parent
    source = load_source(replace(stream.reading, source=str(folder), splits=splits))
    rows_of = {task.name: task.train for task in source.tasks}
    for task in range(stream.split.first_task, len(layout.outputs)):
        rows = rows_of.get(layout.task_names[task] if layout.task_names else None, torch.arange(len(source.y)))
        output_of = dict(zip(map(str, layout.classes[task]), layout.outputs[task], strict=True))
        test = source.samples(rows, layout.encoding).relabelled([output_of.get(str(x), -1) for x in source.classes])
        yield stream.preparation.varied(test.take(test.y >= 0))[0]
