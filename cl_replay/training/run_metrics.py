"""From a run's matrices to its metrics, for each of its readouts."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cl_replay.metric_table import MATRIX
from cl_replay.training.history import History, Row

if TYPE_CHECKING:
    from cl_replay.training.continual import ContinualModule

Matrices = dict[str, list[Row]]


class MatrixMaker:
    """Rows as a tensor, with NaN for None. Each is converted once, which keeps a long stream's metrics cheap."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Row, np.ndarray]] = {}

    def __call__(self, rows: list[Row]) -> Tensor:
        for row in rows:
            if id(row) not in self._known or self._known[id(row)][0] != row:
                self._known[id(row)] = list(row), np.array(row, dtype=float)
        return torch.from_numpy(np.stack([self._known[id(row)][1] for row in rows] or [np.array([np.nan])]))


class RunMetrics:
    def __init__(self, module: "ContinualModule", matrix_of: MatrixMaker) -> None:
        self.history, self.measure, self.readouts = module.history, module.measure, module.readout_names
        self.stored = module.stored_metrics
        self._summarize, self._matrix_of = module.summarize, matrix_of

    def prefix_of(self, readout: str | None) -> str:
        return "" if readout in (None, self.readouts[0]) else f"{readout}/"

    def matrices(self, readout: str | None = None, tasks: int | None = None) -> Matrices:
        """The matrices of a readout, by default the first, up to a number of tasks."""
        own, prefix = self.history.matrix[:tasks], self.prefix_of(readout)
        found = {}
        for name in dict.fromkeys(metric.matrix for metric in self.stored):
            rows = own if prefix + name == MATRIX else self.history.other_matrices.get(prefix + name, [])[:tasks]
            found[name] = rows + [History.padded([], len(row)) for row in own[len(rows) :]]
        return found

    def of(self, matrices: Matrices, readout: str | None = None) -> dict[str, float | None]:
        values = self._summarize(self._matrix_of(matrices[MATRIX]))
        for metric in self.stored:
            if metric.matrix != MATRIX:
                values[metric.key] = metric.of(self._matrix_of(matrices.get(metric.matrix, [])), vars(self.history))
            elif metric.also_takes in ("untrained", "during") and self.prefix_of(readout):
                values[metric.key] = torch.tensor(math.nan)  # These are measured for the first readout alone.
        keys = dict.fromkeys([*(metric.key for metric in self.stored), *values])
        return {key: None if values[key].isnan() else float(values[key]) for key in keys if key in values}

    def task_values(self, task: int) -> dict[str, float]:
        """What loggers get after `task`."""
        return {"task": task} | self._values({name: self.matrices(name, task + 1) for name in self.readouts})

    def test_values(self, rows: dict[str, list[float]]) -> dict[str, float]:
        """The metrics that follow from one measurement, which has a row for each matrix."""
        count, names = len(rows[MATRIX]), list(self.matrices())
        by_readout = {
            readout: {x: [History.padded(rows.get(self.prefix_of(readout) + x, []), count)] * count for x in names}
            for readout in self.readouts
        }
        return self._values(by_readout, only=[metric.key for metric in self.stored if metric.of_last_row])

    def headline(self, row: Row | list[float]) -> dict[str, Tensor]:
        """For callbacks after an evaluation inside a task, which would otherwise read the last task's figure."""
        return {self.stored[0].key: torch.from_numpy(np.array(row, dtype=float)).mean()}

    def _values(self, by_readout: dict[str, Matrices], only: list[str] | None = None) -> dict[str, float]:
        values: dict[str, float] = {}
        for readout, matrices in by_readout.items():
            own = {key: x for key, x in self.of(matrices, readout).items() if only is None or key in only}
            own |= {f"{self.measure}/task_{task}": x for task, x in enumerate(matrices[MATRIX][-1])}
            values |= {self.prefix_of(readout) + name: x for name, x in own.items() if x is not None}
        return values
