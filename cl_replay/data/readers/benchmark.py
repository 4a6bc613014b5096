"""Reads an Avalanche benchmark. The labels and the task labels are taken from its samples."""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset
from torchvision.transforms.functional import pil_to_tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.common.seeding import seeded
from cl_replay.data import benchmarks
from cl_replay.data.readers.arrays import as_array
from cl_replay.data.readers.datasets import Pair, read_rows
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source, form_of
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Task
from cl_replay.errors import UsageError, listed, require

MIXED = -1
"""The head of a task whose samples have several task labels."""


def read_benchmark(reading: Reading, summary: Summary) -> Source:
    """Makes a task of each training experience. All samples are read through the eval transforms."""
    with seeded(reading.seed, "benchmark"):
        benchmark = benchmarks.built(reading.benchmark, reading.benchmark_args or {})
        trains, tests = _data_sets(benchmark, "train", summary), _data_sets(benchmark, "test", summary)
        whole: Any = ConcatDataset(trains + tests)
        x, numbers = read_rows("the benchmark", len(whole), lambda row: _pair(whole[row]))
    summary.leave_out("the streams", getattr(benchmark, "streams", ()), ("train", "test"))
    labels, heads = torch.tensor(numbers).T
    classes, y = labels.unique(return_inverse=True)
    rows, count = torch.arange(len(y)).split(list(map(len, trains + tests))), sum(map(len, trains))
    trained, tested = rows[: len(trains)], rows[len(trains) :]
    pairs = heads * len(classes) + y  # A number for each pair of a task label and a label.
    reuses_labels = len(pairs[:count].unique()) > len(y[:count].unique())
    if len(tests) != len(trains):
        # One test set for all tasks may carry no task labels, which then matter only where labels are reused.
        if len(heads[count:].unique()) == 1 and not reuses_labels:
            pairs, heads[count:] = y, MIXED
        tested = _tests_by_class(trained, tested, pairs)
    tasks = [_task(number, *own, y, heads) for number, own in enumerate(zip(trained, tested, strict=True))]
    names = list(map(str, classes.tolist()))
    scenario = "task" if len(heads[:count].unique()) > 1 else "class"
    source = Source(torch.from_numpy(x), y, classes.tolist(), names, summary, tasks, scenario)
    source.form = form_of(source.x, [(task.head, [names[label] for label in task.classes]) for task in tasks])
    source.reuses_labels = reuses_labels
    return source


def _task(number: int, train: Tensor, test: Tensor, y: Tensor, heads: Tensor) -> Task:
    # By first appearance, so that it makes no difference how the benchmark numbers its classes.
    classes, rows = list(dict.fromkeys(y[train].tolist())), torch.cat([train, test])
    require(
        len(test) and set(y[test].tolist()).issubset(classes),
        f"experience {number} needs test samples, and only of the classes that it trains",
    )
    head, *others = set(heads[rows].tolist()) - {MIXED}
    return Task(rows, classes, head=MIXED if others else head)


def _tests_by_class(trained: tuple[Tensor, ...], tested: tuple[Tensor, ...], classes: Tensor) -> tuple[Tensor, ...]:
    """Gives each task all test samples of its classes, for streams that have different numbers of experiences."""
    every = torch.cat(tested)
    require(
        sum(len(classes[rows].unique()) for rows in tested) == len(classes[every].unique()),
        f"the benchmark has {len(trained)} training but {len(tested)} test experiences, and those share classes, "
        "so it is unknown which tests which: give it one test experience for each",
    )
    return tuple(every[torch.isin(classes[every], classes[rows])] for rows in trained)


def _data_sets(benchmark: Any, name: str, summary: Summary) -> list[Any]:
    experiences = itertools.islice(getattr(benchmark, f"{name}_stream", ()), MAX_TASKS + 1)
    found = [each.dataset.eval() for each in experiences]
    require(
        0 < len(found) <= MAX_TASKS and all(map(len, found)),
        f"data.benchmark must be an Avalanche benchmark with a {name}_stream of 1 to {MAX_TASKS:,} experiences, "
        "none of them empty",
    )
    summary.add_split(f"{name}_stream", sum(map(len, found)))
    return found


def _pair(sample: Any) -> Pair:
    """Returns a sample's input, and a list of its label and task label. Avalanche puts the task label last."""
    given, label, *others = sample
    require(not isinstance(given, list | tuple), "a benchmark's input must be one tensor or picture, not several")
    x = as_array("the benchmark", pil_to_tensor(given) if isinstance(given, Image.Image) else given)
    require(np.isfinite(x).all(), "the benchmark holds NaN or infinity")
    return x, [_whole_number(label), _whole_number(others[-1]) if others else 0]


def _whole_number(value: Any) -> int:
    with suppress(TypeError, ValueError, RuntimeError):  # It is not one number.
        if int(value) == value >= 0:
            return int(value)
    raise UsageError(
        f"a benchmark's label or task label must be one whole number of 0 or more, not {listed([value])}"
    )
