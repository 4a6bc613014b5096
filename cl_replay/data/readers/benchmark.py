"""An Avalanche benchmark as a source. Labels and task labels are those that its samples give."""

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
from cl_replay.data.readers.datasets import Pair, are_equal, read_rows
from cl_replay.data.readers.reading import Reading
from cl_replay.data.source import Source, form_of
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Task
from cl_replay.errors import UsageError, listed, require

MIXED = -1
"""The head of a task whose samples have several task labels."""


def read_benchmark(reading: Reading, summary: Summary) -> Source:
    """It has a task for each training experience, read through the eval transforms."""
    with seeded(reading.seed, "benchmark"):
        benchmark = benchmarks.built(reading.benchmark, reading.benchmark_args or {})
        trains, tests = _data_sets(benchmark, "train", summary), _data_sets(benchmark, "test", summary)
        x, labels, heads = _read([*trains, *tests], summary)
    classes, y = labels.unique(return_inverse=True)
    names = list(map(str, classes.tolist()))
    pairs = heads * len(classes) + y
    rows = torch.arange(len(y)).split([len(each) for each in (*trains, *tests)])
    trained, tested = rows[: len(trains)], rows[len(trains) :]
    reuses_labels = len(pairs[torch.cat(trained)].unique()) > len(y[torch.cat(trained)].unique())
    if len(tests) != len(trains):
        # One test set for all tasks may carry no task labels, which then matter only where labels are reused.
        if len(heads[torch.cat(tested)].unique()) == 1 and not reuses_labels:
            pairs, heads = y, heads.index_fill(0, torch.cat(tested), MIXED)
        tested = _tests_by_class(trained, tested, pairs, summary)
    tasks = []
    for number, (train, test) in enumerate(zip(trained, tested, strict=True)):
        # By first appearance, so that it makes no difference how the benchmark numbers its classes.
        own, both = list(dict.fromkeys(y[train].tolist())), torch.cat([train, test])
        strangers = [names[label] for label in set(y[test].tolist()) - set(own)]
        require(not strangers, f"experience {number} tests classes that it does not train: {listed(strangers)}")
        require(len(test), f"experience {number} has no test samples")
        head, *others = set(heads[both].tolist()) - {MIXED}
        tasks.append(Task(both, own, head=MIXED if others else head))
    summary.leave_out("the streams", getattr(benchmark, "streams", ()), ("train", "test"))
    scenario = "task" if len(heads[torch.cat(trained)].unique()) > 1 else "class"
    form = form_of(x, [(task.head, [names[label] for label in task.classes]) for task in tasks])
    return Source(x, y, classes.tolist(), names, summary, tasks, scenario, form=form, reuses_labels=reuses_labels)


def _tests_by_class(
    trained: tuple[Tensor, ...], tested: tuple[Tensor, ...], classes: Tensor, summary: Summary
) -> tuple[Tensor, ...]:
    """Where the two streams do not pair off, a task is tested on all test samples of its classes."""
    every = torch.cat(tested)
    require(
        sum(len(classes[rows].unique()) for rows in tested) == len(classes[every].unique()),
        f"the benchmark has {len(trained)} training but {len(tested)} test experiences, and those share classes, "
        "so it is unknown which tests which: give it one test experience for each",
    )
    summary.notes.append("The streams differ in length, so each task is tested on all test samples of its classes.")
    if unused := int(torch.isin(classes[every], classes[torch.cat(trained)], invert=True).sum()):
        summary.left_out.append(f"{unused:,} test samples of classes that no experience trains")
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


def _read(data_sets: list[Any], summary: Summary) -> tuple[Tensor, Tensor, Tensor]:
    """All inputs, labels and task labels."""
    whole: Any = ConcatDataset(data_sets)
    first = _input(whole[0])

    def row(number: int) -> Pair:
        x = _input(sample := whole[number])
        require(
            (x.shape, x.dtype) == (first.shape, first.dtype),
            f"the benchmark's eval transform must give one shape and dtype, not {x.dtype} {x.shape} too",
        )
        # As in Avalanche, the task label comes last.
        return x, [_whole_number(sample[1]), _whole_number(sample[-1]) if len(sample) > 2 else 0]

    x, labels = read_rows("the benchmark", len(whole), row)
    if not are_equal(x[:4], (row(number)[0] for number in itertools.count())):
        summary.warnings.append("The benchmark's eval transform is random, and each sample keeps one draw of it.")
    y, heads = torch.tensor(labels).T
    return torch.from_numpy(x), y, heads


def _whole_number(value: Any) -> int:
    with suppress(AttributeError, ValueError, RuntimeError):  # It is no tensor or array of one number.
        value = value.item()
    if isinstance(value, int | float) and value >= 0 and value % 1 == 0:
        return int(value)
    raise UsageError(
        f"a benchmark's label or task label must be one whole number of 0 or more, not {listed([value])}"
    )


def _input(sample: Any) -> np.ndarray:
    require(isinstance(sample, tuple | list) and len(sample) > 1, "a sample of the benchmark has no label")
    given = sample[0]
    require(not isinstance(given, list | tuple), "a benchmark's input must be one tensor or picture, not several")
    x = as_array("the benchmark", pil_to_tensor(given) if isinstance(given, Image.Image) else given)
    require(np.isfinite(x).all(), "the benchmark holds NaN or infinity")
    return x
