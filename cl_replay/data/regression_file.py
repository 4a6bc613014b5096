"""Regression tasks whose samples are held in memory, such as those from a user's file."""

import statistics
from abc import abstractmethod
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.limits import MAX_MAGNITUDE, MAX_TASKS
from cl_replay.common.seeding import generator
from cl_replay.data.readers.numpy_files import Npz
from cl_replay.data.regression_stream import RegressionTasks
from cl_replay.data.scales import Scale
from cl_replay.data.setting_types import PathSetting, Share
from cl_replay.data.stream import fingerprint
from cl_replay.data.tasks import Samples
from cl_replay.errors import listed, require


class StoredTasks(RegressionTasks):
    """Regression tasks with a fixed set of samples.

    A buffer replays the same samples that were trained on. A task's error is the mean squared error on its test
    set.
    """

    train: list[Samples]
    test: list[Samples]

    def __init__(self, validation: Share, seed: int | None) -> None:
        super().__init__(seed)
        self.validation = validation
        self._warnings: list[str] = []

    def warnings(self) -> list[str]:
        return self._warnings

    @abstractmethod
    def make_tasks(self) -> tuple[list[Samples], list[Samples]]:
        """Returns two lists: each task's training samples, and each task's samples to measure on."""

    def setup(self, stage: str | None = None) -> None:
        if hasattr(self, "train"):
            return
        self.train, self.test = self.make_tasks()
        self.sizes, self.dim = [len(y) for _, y in self.train], self.train[0].x.shape[1]
        self.sample_bytes = self.dim * torch.float64.itemsize

    def draw(self, task: int, positions: Tensor, during: int, earlier_uses: int) -> tuple[Tensor, Tensor]:
        return self.train[task].x[positions], self.train[task].y[positions]

    def errors(self, weights: Tensor, count: int) -> list[float]:
        return [float((x @ weights - y).square().mean()) for x, y in self.test[:count]]

    def constant_error(self) -> float:
        mean = torch.cat([y for _, y in self.train]).mean()
        return statistics.fmean(float((y - mean).square().mean()) for _, y in self.test)

    def summary_text(self) -> str:
        measured = sum(len(y) for _, y in self.test)
        counts = f"{sum(self.sizes):,} training and {measured:,} {self.evaluated_on} samples"
        return f"{len(self.sizes)} regression tasks with {self.dim:,} features, {counts}. There is no intercept."

    def facts(self) -> dict[str, Any]:
        return {
            "replayed_samples": "stored",
            "evaluated_on": "validation" if self.validation else "test",
            "source_fingerprint": self.content_id(),
            "source_form": self.source_form,
        }


class RegressionFile(StoredTasks):
    """A stream of regression tasks for a `Regressor`, read from your own .npz file.

    The features and the targets are used as they are. They are not standardised, and no intercept is added.

    Args:
        source: An .npz file with the arrays `x_train`, `y_train`, `task_train`, `x_test`, `y_test` and `task_test`.
            The `x` arrays are samples by features. The others hold each sample's target and task. Tasks count from
            0.
        validation: The share of each task's training samples to hold out and measure on, in place of its test
            samples.
        seed: Chooses the validation samples. By default it is the run's seed.

    Example:
        ```python
        import numpy as np

        from cl_replay.data import RegressionFile

        x, task = np.random.default_rng(0).normal(size=(60, 8)), np.arange(60) % 2
        y = x.sum(1)
        train = {"x_train": x[:40], "y_train": y[:40], "task_train": task[:40]}
        np.savez("mine.npz", **train, x_test=x[40:], y_test=y[40:], task_test=task[40:])
        stream = RegressionFile("mine.npz")
        stream.setup()
        print(stream.sizes)  # [20, 20]
        ```
    """

    def __init__(self, source: PathSetting, validation: Share = 0.0, seed: int | None = None) -> None:
        super().__init__(validation, seed)
        self.source = source

    def content_id(self) -> str:
        self.setup()
        return self._content

    def make_tasks(self) -> tuple[list[Samples], list[Samples]]:
        path = Path(self.source).expanduser()
        require(path.is_file(), f"data.source: there is no file at {path}")
        train, test = (_tasks_of(Npz(path), split) for split in ("train", "test"))
        require(len(train) == len(test), f"{path} has {len(train)} tasks to train on and {len(test)} to test on")
        require(train[0].x.shape[1] == test[0].x.shape[1], f"{path}: x_train and x_test differ in their features")
        self._content = fingerprint(chain(*train, *test), str([len(x) for x, _ in train]))
        if self.validation:
            for task, samples in enumerate(train):
                train[task], test[task] = self._hold_out(task, samples)
        else:
            self._warnings += Scale.of([x for x, _ in train]).check("the array x_test", [x for x, _ in test])
            targets = Scale.of([y[:, None] for _, y in train])
            self._warnings += targets.check("the array y_test", [y[:, None] for _, y in test])
        self.fingerprint = fingerprint(chain(*train, *test))
        return train, test

    def _hold_out(self, task: int, samples: Samples) -> tuple[Samples, Samples]:
        order = torch.randperm(len(samples.y), generator=generator(self.seed, "validation", task))
        count = round(self.validation * len(order))
        require(0 < count < len(order), f"data.validation cannot divide the {len(order)} samples of task {task}")
        return samples.take(order[count:]), samples.take(order[:count])


def _tasks_of(file: Npz, split: str) -> list[Samples]:
    x, y, tasks = (_numbers(file, f"{part}_{split}") for part in ("x", "y", "task"))
    require(x.ndim == 2 and x.numel(), f"{file.path}: x_{split} must be samples x features, not {tuple(x.shape)}")
    require(
        {y.shape, tasks.shape} <= {(len(x),), (len(x), 1)},
        f"{file.path}: y_{split} and task_{split} must hold one number for each of {len(x)} samples, "
        f"not shapes {tuple(y.shape)} and {tuple(tasks.shape)}",
    )
    found = tasks.unique().tolist()
    require(
        found == list(range(min(len(found), MAX_TASKS))),
        f"{file.path}: task_{split} must count from 0 with none missing, to below {MAX_TASKS:,}, "
        f"but has {listed(found)}",
    )
    return [Samples(x, y.flatten()).take(tasks.flatten() == task) for task in found]


def _numbers(file: Npz, name: str) -> Tensor:
    array = file.read(name)
    require(array.dtype.kind in "biuf", f"{file.path}: {name} must hold real numbers, not {array.dtype}")
    values = torch.from_numpy(array.astype(np.float64, order="C"))
    require(
        (values.abs() <= MAX_MAGNITUDE).all(), f"{file.path}: {name} holds NaN or numbers past {MAX_MAGNITUDE:g}"
    )
    return values
