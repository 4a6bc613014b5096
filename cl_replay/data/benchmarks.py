"""Dividing a source into tasks, with Avalanche's `nc_benchmark`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from cl_replay.data import storage
from cl_replay.data.sources import Source
from cl_replay.data.tasks import Samples, Task
from cl_replay.errors import require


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
    require(not untested, f"the test set has no sample of the classes {untested[:5]}: see data.class_order")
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
