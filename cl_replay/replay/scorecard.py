"""The accuracy matrix of your own training loop, with our metrics and a `results.json` that `report` reads."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import torch

from cl_replay.content import content_of
from cl_replay.errors import UsageError, require
from cl_replay.files import write_json
from cl_replay.metric_table import MATRIX, stored_metrics
from cl_replay.replay.loop import ReplayLoop
from cl_replay.results_file import RESULTS, as_results
from cl_replay.settings import REVISION, describe
from cl_replay.type_checks import checked

NOTE = "From your own training code, so runs are told apart only by the settings that it recorded."


class Scorecard:
    """Give it the accuracies after each task. Its rows are saved and restored with the loop's state.

    Args:
        replay: The loop, whose strategy, buffer, plans and seed are recorded.
        num_tasks: The run is complete once it has a row for each.
        folder: Where to write `results.json` after each task. It may hold one only if the loop is restored
            from that run.
        settings: Whatever else decides the outcome, such as the learning rate. Reports average the runs that agree
            in these, and name the others by them.
        test_sizes: Each task's number of test samples, for `acc_pooled`.
        evaluated_on: What the accuracies are measured on.
    """

    @checked
    def __init__(
        self,
        replay: ReplayLoop,
        num_tasks: int,
        folder: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        test_sizes: Collection[int] = (),
        evaluated_on: Literal["test", "validation"] = "test",
    ) -> None:
        require(num_tasks > 0, f"num_tasks must be above 0, not {num_tasks}")
        require(len(test_sizes) in (0, num_tasks), f"test_sizes needs a number for each of {num_tasks} tasks")
        require(
            not replay.follows_global_seed or replay.memory.seed == torch.initial_seed(),
            "the ReplayLoop was built before the seed was set, or reset by a Hugging Face Trainer: give it seed=",
        )
        self.replay, self.num_tasks, self.settings = replay, num_tasks, dict(settings or {})
        self.path = None if folder is None else Path(folder).expanduser() / RESULTS
        self.facts: dict[str, Any] = {"test_sizes": [int(x) for x in test_sizes], "evaluated_on": evaluated_on}
        """Further fields of the results, such as `samples_trained`."""
        self.content = content_of({"replay": replay.strategy, "buffer": replay.memory.buffer}, "model")
        # A loop may have several scorecards. Each finds its rows by its settings, and then by its turn.
        name = json.dumps([num_tasks, evaluated_on, describe(self.settings)], sort_keys=True)
        self._key = f"{name} {replay.scorecards.count(name)}"
        self._added: set[int] = set()
        if self.path and self.path.exists():
            self._continue_file(self.path)
        replay.scorecards.append(name)

    @property
    def matrix(self) -> list[list[float | None]]:
        return self.replay.matrices.setdefault(self._key, [])

    @matrix.setter
    def matrix(self, rows: list[list[float | None]]) -> None:
        self.replay.matrices[self._key] = rows

    @checked
    def add(self, accuracies: Iterable[SupportsFloat]) -> dict[str, float]:
        """Takes a fraction for each task so far, or for all tasks. Returns the values to log."""
        row = [float(accuracy) for accuracy in accuracies]
        require(all(0 <= accuracy <= 1 for accuracy in row), f"accuracies are fractions from 0 to 1, not {row}")
        task = len(row) - 1
        # A program that saves its rows itself gives the restored ones again.
        if task in self._added or not 0 <= task < len(self.matrix) or self.matrix[task][: task + 1] != row:
            task = self._next_task()
            is_latest = task + 1 == self.replay.task == len(self.replay.plans)
            # Only its length says to which task a late row belongs.
            require(
                is_latest or len(row) == task + 1 < self.num_tasks,
                f"task {task} has no row, and the loop has gone on: first add its accuracies on tasks 0 to {task} "
                "alone, or call skip() if they are unknown",
            )
            require(
                len(row) in (task + 1, self.num_tasks),
                f"after task {task}, give an accuracy for each of the {task + 1} tasks so far, not {len(row)}",
            )
            row = row[: task + 1]
            self.matrix.append([*row, *[None] * (self.num_tasks - len(row))])
        self._added.add(task)
        self._write()
        metrics = {key: value for key, value in self._metrics_after(task).items() if value is not None}
        return {"task": task, **metrics, **{f"accuracy/task_{old}": value for old, value in enumerate(row)}}

    def skip(self) -> None:
        """Leaves the next row null, for a task that was not measured. Metrics that need it are undefined."""
        self._next_task()
        self.matrix.append([None] * self.num_tasks)
        self._write()

    def metrics(self) -> dict[str, float | None]:
        """The metrics after the latest row. Undefined ones are None."""
        return self._metrics_after(len(self.matrix) - 1)

    def results(self) -> dict[str, Any]:
        replay, seed = self.replay, self.replay.memory.seed
        method = {"replay": replay.strategy, "buffer": replay.memory.buffer, "retrieval": replay.retrieval}
        require(method.keys().isdisjoint(self.settings), f"settings must not be named {', '.join(method)}")
        fields = {
            "revision": REVISION,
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
        }
        return as_results(fields)

    def _metrics_after(self, task: int) -> dict[str, float | None]:
        rows = [[torch.nan if x is None else x for x in row] for row in self.matrix[: task + 1] or [[None]]]
        matrix = torch.tensor(rows, dtype=torch.float64)
        values = {metric.key: metric.of(matrix, self.facts) for metric in stored_metrics("accuracy", None)}
        return {key: None if value.isnan() else float(value) for key, value in values.items()}

    def _next_task(self) -> int:
        task = len(self.matrix)
        require(task < self.num_tasks, f"all {self.num_tasks} tasks have their row already")
        require(
            task < self.replay.task,
            f"task {task} is not finished: add one row for each task, after the loop over its stages",
        )
        return task

    def _write(self) -> None:
        if self.path:
            write_json(self.path, self.results())

    def _continue_file(self, path: Path) -> None:
        """Takes the rows from the restored run's own file, which may have been written after the state."""
        lost = f"{path} would be lost: choose another folder, or first load the state of its run into the loop"
        require(self.replay.is_restored and self.replay.plans, lost)
        try:
            found = json.loads(path.read_bytes())
            rows, plans = found[MATRIX][: self.replay.task], found["plans"][: self.replay.task]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(lost) from error
        own = json.loads(json.dumps(self.results()))
        require(
            all(found.get(key) == own[key] for key in ("format", "seed", "settings", "content", *self.facts))
            and plans == [plan.as_record() for plan in self.replay.plans[: len(plans)]]
            and all(theirs == ours for theirs, ours in zip(rows, self.matrix, strict=False))
            and all(len(row) == self.num_tasks for row in rows),
            f"{path} is from another run, or has other settings: choose another folder",
        )
        require(
            not found.get("complete") or len(rows) == self.num_tasks,
            f"{path} is complete, and would be lost to this earlier state: choose another folder",
        )
        self.matrix += rows[len(self.matrix) :]
