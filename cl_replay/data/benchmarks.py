"""Avalanche defines the tasks. Each is read once, so Avalanche stays out of the training loop."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_replay.data import storage
from cl_replay.data.sources import Source
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import UsageError, require


def import_avalanche() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of optional solvers that we never call.
        import avalanche
    return avalanche


def split_by_class(source: Source, groups: Sequence[Sequence[int]]) -> list[Task]:
    """One task for each group of class positions."""

    def labels_only(y: Tensor) -> TensorDataset:
        dataset = TensorDataset(torch.arange(len(y)), y)
        dataset.targets = y.tolist()  # type: ignore[attr-defined]
        return dataset

    tested = set(source.y_test.tolist())
    untested = [source.names[label] for group in groups for label in group if label not in tested]
    require(not untested, f"the test set has no sample of the classes {untested[:5]}")
    benchmark = import_avalanche().benchmarks.nc_benchmark(
        labels_only(source.y_train),
        labels_only(source.y_test),
        n_experiences=len(groups),
        task_labels=True,
        fixed_class_order=[label for group in groups for label in group],
        per_exp_classes={task: len(group) for task, group in enumerate(groups)},
        class_ids_from_zero_in_each_exp=True,
    )
    local = torch.tensor(benchmark.class_mapping)

    def take(x: Tensor, y: Tensor, assigned: list[int]) -> Samples:
        rows = torch.tensor(sorted(assigned))
        return Samples(storage.select(x, rows), local[y[rows]])

    return [
        Task(
            take(source.x_train, source.y_train, benchmark.train_exps_patterns_assignment[task]),
            take(source.x_test, source.y_test, benchmark.test_exps_patterns_assignment[task]),
            [source.classes[label] for label in group],
            [source.names[label] for label in group],
        )
        for task, group in enumerate(groups)
    ]


def has_task_labels(benchmark: Any) -> bool:
    labels = [frozenset(getattr(experience, "task_labels", ())) for experience in benchmark.train_stream]
    return len(set(labels)) > 1


def read_benchmark(benchmark: Any) -> list[Task]:
    """One task for each training experience, read through the benchmark's eval transforms."""
    trains = [_read(experience.dataset) for experience in benchmark.train_stream]
    tests = [_read(experience.dataset) for experience in benchmark.test_stream]
    if len(tests) != len(trains):
        require(len(tests) == 1, f"the benchmark has {len(trains)} training but {len(tests)} test experiences")
        # With one test set for all, a task is tested on its own classes.
        tests = [tests[0].take(torch.isin(tests[0].y, train.y)) for train in trains]
    tasks = []
    for number, (train, test) in enumerate(zip(trains, tests, strict=True)):
        # By first appearance, so that it makes no difference how the benchmark numbers its classes.
        classes = list(dict.fromkeys(train.y.tolist()))
        strangers = sorted(set(test.y.tolist()) - set(classes))
        require(not strangers, f"experience {number} tests classes that it does not train: {strangers[:5]}")
        require(len(test.y), f"experience {number} has no test samples")
        position = {label: index for index, label in enumerate(classes)}
        train, test = (Samples(x, torch.tensor([position[c] for c in y.tolist()])) for x, y in (train, test))
        tasks.append(Task(train, test, classes, [str(label) for label in classes]))
    return tasks


def _read(dataset: Any) -> Samples:
    require(len(dataset), "the benchmark has an empty experience")
    dataset = dataset.eval()
    shape, labels = _as_tensor(dataset[0][0]).shape, []

    def read(row: int) -> Tensor:
        sample, label, *_ = dataset[row]
        x = _as_tensor(sample)
        if x.shape != shape:
            raise UsageError(f"the benchmark's eval transform must give one shape, not {shape} and {x.shape}")
        labels.append(int(label))
        return x[None]

    return Samples(storage.collect(map(read, range(len(dataset))), len(dataset)), torch.tensor(labels))


def _as_tensor(sample: Any) -> Tensor:
    if isinstance(sample, Tensor | np.ndarray):
        return torch.as_tensor(sample)
    from torchvision.transforms.functional import pil_to_tensor

    return pil_to_tensor(sample)
