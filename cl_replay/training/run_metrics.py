"""From a run's matrices to its metrics, for each of its readouts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cl_replay.checkpoints.history import History, Row
from cl_replay.results.metric_table import MATRIX, Metric

Matrices = dict[str, list[Row]]
Rows = dict[str, list[float]]
"""One evaluation: a value for each task, by the name of its matrix, such as `matrix` or `NearestMean/matrix`."""


@dataclass
class RunMetrics:
    history: History
    measure: str
    stored: list[Metric]
    readouts: list[str]

    @property
    def prefixes(self) -> list[str]:
        """What each readout's names begin with. The first readout's are the run's own, and have none."""
        return ["", *(f"{readout}/" for readout in self.readouts[1:])]

    @property
    def matrix_names(self) -> list[str]:
        return list(dict.fromkeys(metric.matrix for metric in self.stored))

    def matrices(self, prefix: str = "", tasks: int | None = None) -> Matrices:
        """Those of a readout, up to a number of tasks. Rows that were not measured are null."""
        recorded, found = {MATRIX: self.history.matrix, **self.history.other_matrices}, {}
        for name in self.matrix_names:
            rows = recorded.get(prefix + name, [])[:tasks]
            found[name] = rows + [[None] * len(row) for row in self.history.matrix[len(rows) : tasks]]
        return found

    def of(self, matrices: Matrices, prefix: str = "") -> dict[str, float | None]:
        """A metric that is undefined is None."""
        tensors = {name: torch.tensor(np.array(rows or [[None]], dtype=float)) for name, rows in matrices.items()}
        # The untrained network and the inside of tasks are measured for the first readout alone.
        facts: dict[str, Any] = vars(self.history) | ({"untrained": [], "during": []} if prefix else {})
        values = {metric.key: float(metric.of(tensors[metric.matrix], facts)) for metric in self.stored}
        return {key: None if math.isnan(value) else value for key, value in values.items()}

    def after_task(self, task: int) -> dict[str, float]:
        """What loggers get."""
        values: dict[str, float] = {"task": task}
        for prefix in self.prefixes:
            values |= self._named(self.matrices(prefix, task + 1), prefix)
        return values

    def of_evaluation(self, rows: Rows, tasks: int) -> dict[str, float]:
        """The metrics that need no earlier evaluation, over the first `tasks` tasks."""
        values: dict[str, float] = {}
        for prefix in self.prefixes:
            matrices = {
                x: [History.padded(rows.get(prefix + x, [])[:tasks], tasks)] * tasks for x in self.matrix_names
            }
            values |= self._named(matrices, prefix)
            for metric in self.stored:
                if not metric.of_last_row:
                    values.pop(prefix + metric.key, None)
        return values

    def _named(self, matrices: Matrices, prefix: str) -> dict[str, float]:
        by_task = {f"{self.measure}/task_{task}": value for task, value in enumerate(matrices[MATRIX][-1])}
        return {prefix + name: x for name, x in (self.of(matrices, prefix) | by_task).items() if x is not None}
