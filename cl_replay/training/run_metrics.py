"""Computes a run's metrics from its matrices of scores, for each of its readouts."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from cl_replay.checkpoints.history import History, Row
from cl_replay.results.metric_table import MATRIX, Metric

Matrices = dict[str, list[Row]]
Rows = dict[str, list[float]]
"""The result of one evaluation. It maps a matrix's name, such as `NearestMean/matrix`, to each task's score."""


@dataclass
class RunMetrics:
    history: History
    measure: str
    stored: list[Metric]
    readouts: list[str]

    @property
    def prefixes(self) -> list[str]:
        """The prefix of each readout's keys, such as `NearestMean/`. The first readout's is empty."""
        return ["", *(f"{readout}/" for readout in self.readouts[1:])]

    def matrices(self, prefix: str = "", tasks: int | None = None) -> Matrices:
        """One readout's matrices for the first `tasks` tasks. A row that was not measured is filled with None."""
        recorded, found = {MATRIX: self.history.matrix, **self.history.other_matrices}, {}
        for name in dict.fromkeys(metric.matrix for metric in self.stored):
            rows = recorded.get(prefix + name, [])[:tasks]
            found[name] = rows + [[None] * len(row) for row in self.history.matrix[len(rows) : tasks]]
        return found

    def of(self, prefix: str = "", tasks: int | None = None) -> dict[str, float | None]:
        """One readout's metrics after the first `tasks` tasks. A metric that is undefined is None."""
        matrices = self.matrices(prefix, tasks).items()
        tensors = {name: torch.tensor(np.array(rows or [[None]], dtype=float)) for name, rows in matrices}
        # These are measured for the first readout alone.
        facts = vars(replace(self.history, untrained=[], during=[], next_accuracies=[]) if prefix else self.history)
        values = {metric.key: float(metric.of(tensors[metric.matrix], facts)) for metric in self.stored}
        return {key: None if math.isnan(value) else value for key, value in values.items()}

    def after_task(self, task: int) -> dict[str, float]:
        """The values to log after this task."""
        return {"task": task, **self._by_name(task + 1)}

    def of_evaluation(self, rows: Rows, tasks: int) -> dict[str, float]:
        """The metrics that a single evaluation can give, such as ACC, over the first `tasks` tasks."""
        matrices = {name: [History.padded(row[:tasks], tasks)] * tasks for name, row in rows.items()}
        history = replace(self.history, matrix=matrices[MATRIX], other_matrices=matrices)
        return replace(self, history=history, stored=[x for x in self.stored if x.of_last_row])._by_name(tasks)

    def _by_name(self, tasks: int) -> dict[str, float]:
        """Every readout's metrics and latest scores on each task, by the names under which they are logged."""
        values: dict[str, float] = {}
        for prefix in self.prefixes:
            row = self.matrices(prefix, tasks)[MATRIX][-1]
            found = self.of(prefix, tasks) | {f"{self.measure}/task_{task}": x for task, x in enumerate(row)}
            values |= {prefix + name: value for name, value in found.items() if value is not None}
        return values
