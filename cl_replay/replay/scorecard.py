"""The accuracy matrix of your own training loop, with our metrics and a `results.json` that `report` reads."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cl_replay.content import content_of
from cl_replay.errors import require, require_choice
from cl_replay.files import write_json
from cl_replay.metric_table import MATRIX, stored_metrics
from cl_replay.replay.loop import ReplayLoop
from cl_replay.settings import describe

FORMAT = 1
NOTE = "From your own training code, so runs are told apart only by the settings that it recorded."


class Scorecard:
    """Give it the accuracies after each task.

    Args:
        replay: The loop, whose strategy, buffer, plans and seed are recorded.
        num_tasks: The run is complete once it has a row for each.
        folder: Where to write `results.json` after each task. It must not hold one already.
        settings: Whatever else decides the outcome, such as the learning rate. Reports average the runs that agree
            in these, and name the others by them.
        test_sizes: Each task's number of test samples, for `acc_pooled`.
        evaluated_on: What the accuracies are measured on.
    """

    def __init__(
        self,
        replay: ReplayLoop,
        num_tasks: int,
        folder: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        test_sizes: Sequence[int] = (),
        evaluated_on: str = "test",
    ) -> None:
        require(num_tasks > 0, f"num_tasks must be above 0, not {num_tasks}")
        require(len(test_sizes) in (0, num_tasks), f"test_sizes needs a number for each of {num_tasks} tasks")
        require_choice("evaluated_on", evaluated_on, ["test", "validation"])
        require(
            not replay.follows_global_seed or replay.memory.seed == torch.initial_seed(),
            "the ReplayLoop was built before the seed was set, and has an old one: build it later, or pass seed=",
        )
        self.replay, self.num_tasks, self.settings = replay, num_tasks, dict(settings or {})
        self.path = None if folder is None else Path(folder).expanduser() / "results.json"
        require(not (self.path and self.path.exists()), f"{self.path} would be lost: choose another folder")
        self.matrix: list[list[float | None]] = []
        self.facts: dict[str, Any] = {"test_sizes": list(test_sizes), "evaluated_on": evaluated_on}
        """Further fields of the results, such as `samples_trained`."""
        self.content = content_of({"replay": replay.strategy, "buffer": replay.memory.buffer}, "model")

    def add(self, accuracies: Sequence[float]) -> dict[str, float]:
        """Takes a fraction for each task so far, or for all tasks. Returns the values to log."""
        task, row = len(self.matrix), [float(accuracy) for accuracy in accuracies]
        require(task < self.num_tasks, f"all {self.num_tasks} tasks have their row already")
        require(
            task < self.replay.task,
            f"task {task} is not finished: add one row for each task, after the loop over its stages",
        )
        require(
            len(row) in (task + 1, self.num_tasks),
            f"after task {task}, give an accuracy for each of the {task + 1} tasks so far, not {len(row)}",
        )
        require(all(0 <= accuracy <= 1 for accuracy in row), f"accuracies are fractions from 0 to 1, not {row}")
        row = row[: task + 1]
        self.matrix.append([*row, *[None] * (self.num_tasks - len(row))])
        if self.path:
            write_json(self.path, self.results())
        metrics = {key: value for key, value in self.metrics().items() if value is not None}
        return {"task": task, **metrics, **{f"accuracy/task_{old}": value for old, value in enumerate(row)}}

    def metrics(self) -> dict[str, float | None]:
        """Undefined ones are None."""
        rows = [[torch.nan if cell is None else cell for cell in row] for row in self.matrix or [[None]]]
        matrix = torch.tensor(rows, dtype=torch.float64)
        values = {metric.key: metric.of(matrix, self.facts) for metric in stored_metrics("accuracy", None)}
        return {key: None if value.isnan() else float(value) for key, value in values.items()}

    def results(self) -> dict[str, Any]:
        replay, seed = self.replay, self.replay.memory.seed
        method = {"replay": replay.strategy, "buffer": replay.memory.buffer, "retrieval": replay.retrieval}
        require(method.keys().isdisjoint(self.settings), f"settings must not be named {', '.join(method)}")
        return {
            "format": FORMAT,
            "complete": len(self.matrix) == self.num_tasks,
            "measure": "accuracy",
            "seed": seed,
            **self.metrics(),
            MATRIX: self.matrix,
            "plans": [plan.as_record() for plan in replay.plans[: len(self.matrix)]],
            **self.facts,
            "memory": replay.memory.sizes,
            "notes": [NOTE],
            "content": self.content,
            "settings": describe({"model": method | self.settings, "data": {"seed": seed}, "trainer": {}}),
            "versions": {"python": platform.python_version(), **{x: version(x) for x in ("cl-replay", "torch")}},
        }
