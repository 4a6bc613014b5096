"""The matrix of scores of your own training loop, with our metrics and a `results.json` that `report` reads."""

import json
import math
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch
from more_itertools import padded

from cl_replay.common.files import write_json
from cl_replay.errors import DivergedError, require
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.results.file import RESULTS, as_results, results_in
from cl_replay.results.metric_table import MATRIX, metrics_of
from cl_replay.settings.content import content_of
from cl_replay.settings.description import REVISION, describe
from cl_replay.settings.type_checks import PositiveInt, checked

NOTE = "From your own training code, so runs are told apart only by the settings that it recorded."
INITIAL_MEMORY = "In plans, task 0 is the initial memory, and the matrix's tasks count from 1."
TAKEN = (
    "acc", "bwt", "bwt_final", "fwt", "forgetting", "just_learned", "task", "format", "revision", "complete",
    "measure", "seed", "matrix", "plans", "memory", "notes", "content", "settings", "versions", "watched",
    "untrained", "seeds", "samples", "seconds", "state", "parameters", "flops", "pairs", "device", "processes",
)  # fmt: skip
"""Fields of the results and columns of reports, which a measure's name would replace."""
Scores = Iterable[SupportsFloat]
Watched = Mapping[str, SupportsFloat]


class Scorecard:
    """Give it the scores after each task. Its rows are saved and restored with the loop's state.

    Args:
        replay: The loop, whose strategy, buffer, plans and seed are recorded.
        num_tasks: The run is complete once it has a row for each.
        folder: Where to write `results.json` after each task. It may hold one only if the loop is restored
            from that run.
        settings: Whatever else decides the outcome, such as the learning rate. Reports average the runs that agree
            in these, and name the others by them.
        test_sizes: Each task's number of test samples, for `acc_pooled`.
        evaluated_on: What the scores are measured on.
        measure: The scores' name, such as `loss`. Any but `accuracy` is shown as it is, not in percent.
        higher_is_better: Needed for any measure but `accuracy`.
    """

    @checked
    def __init__(
        self,
        replay: ReplayLoop,
        num_tasks: PositiveInt,
        folder: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        test_sizes: Collection[int] = (),
        evaluated_on: Literal["test", "validation"] = "test",
        measure: str = "accuracy",
        higher_is_better: bool | None = None,
    ) -> None:
        is_name = re.fullmatch(r"[^\W\d][\w -]{0,39}", measure) and measure not in TAKEN
        require(is_name, f"measure must be a short name that results do not use already, not {measure!r}")
        self.measure = measure
        self._direction = {} if measure == "accuracy" else {"higher_is_better": higher_is_better}
        if self._direction:
            require(higher_is_better is not None, f"say whether a higher {measure} is better: higher_is_better=")
            require(not test_sizes, "test_sizes are for pooled accuracy: leave them out")
        else:
            require(higher_is_better is not False, "a higher accuracy is better: name another measure")
        require(len(test_sizes) in (0, num_tasks), f"test_sizes needs a number for each of {num_tasks} tasks")
        require(
            not replay.follows_global_seed or replay.memory.seed == torch.initial_seed(),
            "the ReplayLoop was built before the seed was set, or reset by a Hugging Face Trainer: give it seed=",
        )
        self.replay, self.num_tasks, self.settings = replay, num_tasks, dict(settings or {})
        self.facts: dict[str, Any] = {"test_sizes": list(map(int, test_sizes)), "evaluated_on": evaluated_on}
        """Further fields of the results, such as `samples_trained`."""
        self.notes = [INITIAL_MEMORY] if replay.first_task else []
        self.content = content_of({"replay": replay.learner.strategy, "buffer": replay.memory.buffer}, "model")
        # A loop may have several scorecards. Each finds its rows by its settings, and then by its turn.
        name = json.dumps([num_tasks, evaluated_on, describe(self.settings)], sort_keys=True)
        if self._direction:
            name += f" {measure}"
        self._key = f"{name} {replay.scorecards.count(name)}"
        self.path = None if folder is None else Path(folder).expanduser() / RESULTS
        if self.path and self.path.exists():
            self._continue_file(self.path)
        replay.scorecards.append(name)

    @property
    def matrix(self) -> list[list[float | None]]:
        return self.replay.matrices.setdefault(self._key, [])

    @property
    def _others(self) -> dict[str, Any]:
        """`untrained`: a score for each task. `watched`: for each set, one before the first task and one a row."""
        return self.replay.other_scores.setdefault(self._key, {"untrained": [], "watched": {}})

    @checked
    def start(self, scores: Scores = (), watched: Watched | None = None) -> None:
        """Takes the scores before the first task: on all tasks, or on none, and on the watched sets."""
        row = self._checked(scores)
        require(
            not self.replay.plans, "start() is for the model before the first task: after a resume, leave it out"
        )
        require(
            len(row) in (0, self.num_tasks),
            f"start() takes a score for each of {self.num_tasks} tasks, not {len(row)}",
        )
        self._others["untrained"] = row
        self._others["watched"] = {name: [score] for name, score in self._checked_watched(watched).items()}

    @checked
    def add(self, accuracies: Scores, watched: Watched | None = None) -> dict[str, float]:
        """Takes a score for each task so far, or for all, and any watched sets'. Returns the values to log."""
        row, others = self._checked(accuracies), self._checked_watched(watched)
        known = self._others["watched"]
        require(
            not known or known.keys() == others.keys(), f"give watched= the same sets each time: {', '.join(known)}"
        )
        task = self._next_task()
        is_latest = task + 1 == self.replay.task == len(self.replay.plans) - self.replay.first_task
        # Only its length says to which task a late row belongs.
        require(
            is_latest or len(row) == task + 1 < self.num_tasks,
            f"task {task} has no row, and the loop has gone on: first add its scores on tasks 0 to {task} "
            "alone, or call skip() if they are unknown",
        )
        require(
            len(row) in (task + 1, self.num_tasks),
            f"after task {task}, give a score for each of the {task + 1} tasks so far, not {len(row)}",
        )
        row = row if self._others["untrained"] else row[: task + 1]
        for name, score in others.items():
            known[name] = [*padded(known.get(name, []), n=task + 1), score]
        self._append(row)
        metrics = {key: value for key, value in self.metrics().items() if value is not None}
        return {"task": task, **metrics, **{f"{self.measure}/task_{old}": value for old, value in enumerate(row)}}

    def skip(self) -> None:
        """Leaves the next row null, for a task that was not measured. Metrics that need it are undefined."""
        self._next_task()
        self._append([])

    def metrics(self) -> dict[str, float | None]:
        """The metrics after the latest row. Undefined ones are None."""
        matrix = torch.from_numpy(np.array(self.matrix or [[None]], float))  # None becomes NaN.
        known = self.facts | self._description()
        # A metric that takes a further field exists if that is known. Any other must hold in every scenario.
        values = {
            metric.key: float(metric.of(matrix, known))
            for metric in metrics_of([known])
            if metric.stored and (metric.also_takes in known if metric.also_takes else not metric.only_in)
        }
        return {key: None if math.isnan(value) else value for key, value in values.items()}

    def results(self) -> dict[str, Any]:
        replay, seed, complete = self.replay, self.replay.memory.seed, len(self.matrix) == self.num_tasks
        method = {"replay": replay.learner.strategy, "buffer": replay.memory.buffer, "retrieval": replay.retrieval}
        method |= replay.further_settings
        require(method.keys().isdisjoint(self.settings), f"settings must not be named {', '.join(method)}")
        fields = {
            "revision": REVISION,
            "complete": complete,
            **self._description(),
            "seed": seed,
            **self.metrics(),
            MATRIX: self.matrix,
            "plans": self._plans(len(self.matrix)),
            **self.facts,
            "memory": replay.memory.sizes,
            "notes": [NOTE, *self.notes, *(replay.learner.strategy.notes(replay.plans) if complete else ())],
            "content": self.content,
            "settings": describe({"model": method | self.settings, "data": {"seed": seed}, "trainer": {}}),
        }
        return as_results(fields)

    def _append(self, row: list[float]) -> None:
        self.matrix.append(list(padded(row, n=self.num_tasks)))
        self.write()

    def _plans(self, tasks: int) -> list[dict[str, Any]]:
        return [plan.as_record() for plan in self.replay.plans[: self.replay.first_task + tasks]]

    def _description(self) -> dict[str, Any]:
        return {"measure": self.measure, **self._direction, **{name: x for name, x in self._others.items() if x}}

    def _checked(self, scores: Scores) -> list[float]:
        require(not isinstance(scores, Mapping), "give the tasks' scores as a list, in the tasks' order")
        row = list(map(float, scores))
        is_fraction = self.measure != "accuracy" or all(0 <= score <= 1 for score in row)
        require(is_fraction, f"accuracies are fractions from 0 to 1, not {row}: for other scores, set measure=")
        if not all(map(math.isfinite, row)):
            raise DivergedError(f"training diverged: the {self.measure} is {row}")
        return row

    def _checked_watched(self, watched: Watched | None) -> dict[str, float]:
        for name in watched or {}:
            is_name = re.fullmatch(r"\w[\w -]{0,39}", name) and not name.endswith(
                ("change", "pooled", "incremental", "anytime", "task_il")
            )
            require(is_name, f"a watched set needs a short, plain name of its own, not {name!r}")
        return dict(zip(watched or {}, self._checked((watched or {}).values()), strict=True))

    def _next_task(self) -> int:
        task = len(self.matrix)
        require(task < self.num_tasks, f"all {self.num_tasks} tasks have their row already")
        require(
            task < self.replay.task,
            f"task {task} is not finished: add one row for each task, after the loop over its stages",
        )
        return task

    def write(self) -> None:
        if self.path:
            write_json(self.path, self.results())

    def _continue_file(self, path: Path) -> None:
        """Takes the rows from the restored run's own file, which may have been written after the state."""
        found, replay = results_in(path.parent), self.replay
        require(
            found and replay.is_restored and replay.plans,
            f"{path} would be lost: choose another folder, or first load the state of its run into the loop",
        )
        rows, expected = found[MATRIX][: replay.task], json.loads(json.dumps(self.results()))
        require(
            all(found.get(key) == expected[key] for key in ("seed", "measure", "settings", "content", *self.facts))
            and found.get("plans", [])[: replay.first_task + len(rows)] == self._plans(len(rows))
            and all(map(operator.eq, rows, self.matrix))
            and all(len(row) == self.num_tasks for row in rows),
            f"{path} is from another run, or has other settings: choose another folder",
        )
        require(
            not found["complete"] or len(rows) == self.num_tasks,
            f"{path} is complete, and would be lost to this earlier state: choose another folder",
        )
        if len(rows) > len(self.matrix):
            self.matrix[:] = rows
            self._others["watched"] = {name: x[: len(rows) + 1] for name, x in found.get("watched", {}).items()}
