"""The matrix of scores of your own training loop, with our metrics and a `results.json` that `report` reads."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, SupportsFloat

import numpy as np
import torch
from more_itertools import always_iterable, padded

from cl_replay.common.files import write_json
from cl_replay.errors import DivergedError, require
from cl_replay.replay.loop.processes import is_first_process
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.results.file import RESULTS, as_results, results_in
from cl_replay.results.metric_table import MATRIX, metrics_of
from cl_replay.settings.content import content_of
from cl_replay.settings.description import REVISION, describe
from cl_replay.settings.type_checks import Range, checked

NOTE = "From your own training code, so runs are told apart only by the settings that it recorded."
INITIAL_MEMORY = "In plans, task 0 is the initial memory, and the matrix's tasks count from 1."
TAKEN = (
    "acc", "bwt", "bwt_final", "fwt", "forgetting", "just_learned", "task", "format", "revision", "complete",
    "measure", "seed", "matrix", "plans", "memory", "notes", "content", "settings", "versions", "watched",
    "untrained", "seeds", "samples", "seconds", "state", "parameters", "flops", "pairs", "device", "processes",
)  # fmt: skip
"""Fields of the results and columns of reports, which a measure's name would replace."""
SAME = ("seed", "measure", "further_measures", "settings", "content", "evaluated_on")
"""What a run's file must share with a scorecard that writes on in it."""
DIRECTIONS = {"loss$": False, "(accuracy|f1|precision|recall|auroc|bleu)$|^rouge": True}
TAKEN_ENDINGS = ("change", "pooled", "incremental", "anytime", "task_il", "next", "bwt", "forgetting")
Scores = Iterable[SupportsFloat] | Mapping[str, Iterable[SupportsFloat]]
"""A score for each task. With several measures, a dict of them by measure."""
Watched = Mapping[str, SupportsFloat | Mapping[str, SupportsFloat]]


class Scorecard:
    """Records the scores of your own training loop, works out the metrics, and writes `results.json`.

    Call `add` after each task. The scores are saved and restored with the loop's state.

    Args:
        replay: The loop, whose strategy, buffer, plans and seed are recorded.
        num_tasks: How many tasks there are. The run is complete once each has its row. With None, it counts as
            complete after every task.
        folder: Where to write `results.json` after each task. If that file exists, the loop must have been
            restored from the same run.
        settings: Everything else that affects the result, such as the learning rate. Reports treat runs with
            equal settings as seeds of one method.
        test_sizes: Each task's number of test samples, which `acc_pooled` needs.
        evaluated_on: Whether the scores are measured on `test` or `validation` data.
        measure: The name of the scores, such as `loss`, or a list of names. Reports rank by the first. They show
            `accuracy` in percent, and any other measure as it is.
        higher_is_better: Whether a higher score is better, for a measure whose name does not say so. For several
            measures, give a dict by name.

    Example:
        ```python
        from cl_replay import Concurrent, ReplayLoop, Scorecard

        loop = ReplayLoop(Concurrent(), seed=0)
        card = Scorecard(loop, num_tasks=2)
        for task, accuracies in [([("a", 0), ("b", 1)], [0.9]), ([("c", 2), ("d", 3)], [0.7, 0.8])]:
            for stage in loop.stages(task):
                pass  # Train here, and measure the accuracies after the last stage.
            card.add(accuracies)
        print(card.metrics()["acc"])  # 0.75
        ```
    """

    @checked
    def __init__(
        self,
        replay: ReplayLoop,
        num_tasks: Annotated[int | None, Range(above=0)] = None,
        folder: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        test_sizes: Collection[int] = (),
        evaluated_on: Literal["test", "validation"] = "test",
        measure: str | Sequence[str] = "accuracy",
        higher_is_better: bool | Mapping[str, bool] | None = None,
    ) -> None:
        self.directions = {result_name(key): _is_higher(key, higher_is_better) for key in always_iterable(measure)}
        require(self.directions, "measure names nothing")
        self.measure = next(iter(self.directions))
        require(self.measure == "accuracy" or not test_sizes, "test_sizes are for pooled accuracy: leave them out")
        require(
            num_tasks is None or len(test_sizes) in (0, num_tasks),
            f"test_sizes needs a number for each of {num_tasks} tasks",
        )
        require(
            not replay.follows_global_seed or replay.memory.seed == torch.initial_seed(),
            "the ReplayLoop was built before the seed was set, or reset by a Hugging Face Trainer: give it seed=",
        )
        self.replay, self.num_tasks, self.settings = replay, num_tasks, dict(settings or {})
        self.facts: dict[str, Any] = {"test_sizes": list(map(int, test_sizes)), "evaluated_on": evaluated_on}
        """Further fields of the results, such as `samples_trained`."""
        self.notes = [INITIAL_MEMORY] if replay.first_task else []
        self.content = content_of({"replay": replay.learner.strategy, "buffer": replay.memory.buffer}, "model")
        # A loop may have several scorecards. Each finds its rows by its settings, and equal ones by their order.
        name = json.dumps([evaluated_on, describe(self.settings)], sort_keys=True)
        names = {x: name if x == "accuracy" else f"{name} {x}" for x in self.directions}
        self._keys = {measure: f"{name} {replay.scorecards.count(name)}" for measure, name in names.items()}
        self.path = None if folder is None else Path(folder).expanduser() / RESULTS
        if self.path and is_first_process() and self.path.exists():
            self._continue_file(self.path)
        replay.scorecards += names.values()

    @property
    def matrix(self) -> list[list[float | None]]:
        """The first measure's scores. `matrix[i][j]` is the score on task `j` after task `i`, or None."""
        return self.matrices[self.measure]

    @property
    def matrices(self) -> dict[str, list[list[float | None]]]:
        """For each measure, a row for each finished task, with a column for each task."""
        found = {measure: self.replay.matrices.setdefault(key, []) for measure, key in self._keys.items()}
        for rows in found.values():
            width = max(self.num_tasks or 0, len(rows), *map(len, rows))
            rows[:] = [list(padded(row, n=width)) for row in rows]
        return found

    def _others(self, measure: str) -> dict[str, Any]:
        """A measure's scores that are not in its matrix.

        `untrained` has each task's score before any training. `watched` has a list for each watched set, with its
        score before the first task and after each.
        """
        return self.replay.other_scores.setdefault(self._keys[measure], {"untrained": [], "watched": {}})

    @checked
    def start(self, scores: Scores | None = None, watched: Watched | None = None) -> None:
        """Records the model's scores before the first task.

        Args:
            scores: A score for every task, which `fwt` needs. With several measures, a dict of such lists.
            watched: The score of each set that is never trained on, by name.
        """
        require(
            not self.replay.plans, "start() is for the model before the first task: after a resume, leave it out"
        )
        scores = dict.fromkeys(self._keys, ()) if scores is None else scores
        for measure, (row, others) in self._by_measure(scores, watched).items():
            require(
                self.num_tasks is None or len(row) in (0, self.num_tasks),
                f"start() takes a score for each of {self.num_tasks} tasks, not {len(row)}",
            )
            self._others(measure).update(untrained=row, watched={name: [score] for name, score in others.items()})

    @checked
    def add(self, accuracies: Scores, watched: Watched | None = None) -> dict[str, float]:
        """Records the scores after a task, and writes `results.json`.

        Args:
            accuracies: A score for each task so far, or for all tasks. Accuracies are fractions from 0 to 1. With
                several measures, give a dict of such lists by measure.
            watched: The score of each set that is never trained on, by name. With several measures, each score is
                a dict by measure.

        Returns:
            The task's number, its row of scores and the metrics so far, by name, for your logger.
        """
        given, task = self._by_measure(accuracies, watched), self._next_task()
        is_latest = task + 1 == self.replay.task == len(self.replay.plans) - self.replay.first_task
        for measure, (row, others) in given.items():
            known = self._others(measure)["watched"]
            require(
                not known or known.keys() == others.keys(),
                f"give watched= the same sets each time: {', '.join(known)}",
            )
            # If the loop has gone on to later tasks, only a row's length says to which task it belongs.
            require(
                is_latest or len(row) == task + 1 != self.num_tasks,
                f"task {task} has no row, and the loop has gone on: first add its scores on tasks 0 to {task} "
                "alone, or call skip() if they are unknown",
            )
            require(
                len(row) in (task + 1, self.num_tasks or len(self._others(measure)["untrained"]) or None),
                f"after task {task}, give a score for each of the {task + 1} tasks so far, not {len(row)}",
            )
        logged: dict[str, float] = {"task": task}
        for measure, (row, others) in given.items():
            own = self._others(measure)
            self.matrices[measure].append([*(row if own["untrained"] else row[: task + 1])])
            for name, score in others.items():
                own["watched"][name] = [*padded(own["watched"].get(name, []), n=task + 1), score]
            logged |= {
                f"{measure}/task_{old}": x for old, x in enumerate(self.matrices[measure][-1]) if x is not None
            }
        self.write()
        return logged | {key: value for key, value in self.metrics().items() if value is not None}

    def skip(self) -> None:
        """Leaves the next row null, for a task that was not measured. Metrics that need it are undefined."""
        self._next_task()
        for rows in self.matrices.values():
            rows.append([])
        self.write()

    def metrics(self) -> dict[str, float | None]:
        """Returns the metrics after the latest task, such as `acc` and `bwt`. Those that are undefined are None."""
        known, values = self.facts | self._scores(), {}
        for metric in metrics_of([known]):
            # A metric that takes a further field exists if that is known. Any other must hold in every scenario.
            if metric.stored and (metric.also_takes in known if metric.also_takes else not metric.only_in):
                matrix = torch.from_numpy(np.array(known[metric.matrix] or [[None]], float))  # None becomes NaN.
                values[metric.key] = float(metric.of(matrix, known))
        return {key: None if math.isnan(value) else value for key, value in values.items()}

    def results(self) -> dict[str, Any]:
        """Returns the content of `results.json`."""
        replay, seed, complete = self.replay, self.replay.memory.seed, len(self.matrix) >= (self.num_tasks or 1)
        method = {"replay": replay.learner.strategy, "buffer": replay.memory.buffer, "retrieval": replay.retrieval}
        method |= replay.further_settings
        require(method.keys().isdisjoint(self.settings), f"settings must not be named {', '.join(method)}")
        fields = {
            "revision": REVISION,
            "complete": complete,
            **self._scores(),
            "seed": seed,
            **self.metrics(),
            "plans": self._plans(len(self.matrix)),
            **self.facts,
            "memory": replay.memory.sizes,
            "notes": [NOTE, *self.notes, *(replay.learner.strategy.notes(replay.plans) if complete else ())],
            "content": self.content,
            "settings": describe({"model": method | self.settings, "data": {"seed": seed}, "trainer": {}}),
        }
        return as_results(fields)

    def _plans(self, tasks: int) -> list[dict[str, Any]]:
        return [plan.as_record() for plan in self.replay.plans[: self.replay.first_task + tasks]]

    def _scores(self) -> dict[str, Any]:
        """The fields of the results that hold scores. Those of a further measure end in its name."""
        (first, is_higher), *further = self.directions.items()
        fields: dict[str, Any] = {
            "measure": first,
            **({} if first == "accuracy" else {"higher_is_better": is_higher}),
        }
        for measure, rows in self.matrices.items():
            ending, own = "" if measure == first else f"_{measure}", self._others(measure)
            fields[MATRIX + ending] = rows
            if own["watched"]:
                fields[f"watched{ending}"] = own["watched"]
        # The untrained model was never measured on tasks that came later.
        if len(untrained := self._others(first)["untrained"]) >= max(self.num_tasks or 1, len(self.matrix)):
            fields["untrained"] = untrained
        return fields | ({"further_measures": dict(further)} if further else {})

    def _by_measure(
        self, scores: Scores, watched: Watched | None
    ) -> dict[str, tuple[list[float], dict[str, float]]]:
        """For each measure, the tasks' scores and the watched sets'."""
        for name in watched or {}:
            is_name = re.fullmatch(r"\w[\w -]{0,39}", name) and not name.endswith(TAKEN_ENDINGS)
            require(is_name, f"a watched set needs a short, plain name of its own, not {name!r}")
        found = {}
        for measure in self._keys:
            row = list(map(float, self._of(measure, scores)))
            others = {name: float(self._of(measure, score)) for name, score in (watched or {}).items()}
            every = [*row, *others.values()]
            is_fraction = measure != "accuracy" or all(0 <= score <= 1 for score in every)
            require(
                is_fraction, f"accuracies are fractions from 0 to 1, not {every}: for other scores, set measure="
            )
            if not all(map(math.isfinite, every)):
                raise DivergedError(f"training diverged: the {measure} is {every}")
            found[measure] = row, others
        return found

    def _of(self, measure: str, given: Any) -> Any:
        by_measure = (
            {result_name(str(key)): x for key, x in given.items()}
            if isinstance(given, Mapping)
            else {self.measure: given}
        )
        require(
            by_measure.keys() == self._keys.keys(),
            f"give the tasks' scores as a list, in their order, for each of {', '.join(self._keys)}",
        )
        return by_measure[measure]

    def _next_task(self) -> int:
        task = len(self.matrix)
        require(task != self.num_tasks, f"all {self.num_tasks} tasks have their row already")
        require(
            task < self.replay.task,
            f"task {task} is not finished: add one row for each task, after the loop over its stages",
        )
        return task

    def write(self) -> None:
        """Writes `results.json`, if there is a folder. `add` and `skip` do this themselves."""
        if self.path and is_first_process():
            write_json(self.path, self.results())

    def _continue_file(self, path: Path) -> None:
        """Checks that the file is the restored run's own, and takes any rows that the state lacks."""
        found, replay = results_in(path.parent), self.replay
        require(
            found and replay.is_restored and replay.plans,
            f"{path} would be lost: choose another folder, or first load the state of its run into the loop",
        )
        count, expected = min(len(found[MATRIX]), replay.task), json.loads(json.dumps(self.results()))
        rows_of_both = zip(found[MATRIX], self.matrix, strict=False)
        require(
            all(found.get(key) == expected.get(key) for key in SAME)
            and found.get("plans", [])[: replay.first_task + count] == self._plans(count)
            and all(x == y for theirs, ours in rows_of_both for x, y in zip(theirs, ours, strict=False))
            and all(len(row) <= (self.num_tasks or len(row)) for row in found[MATRIX]),
            f"{path} is from another run, or has other settings: choose another folder",
        )
        require(
            not found["complete"] or count == len(found[MATRIX]) or self.num_tasks is None,
            f"{path} is complete, and would be lost to this earlier state: choose another folder",
        )
        for measure, rows in self.matrices.items():
            ending = "" if measure == self.measure else f"_{measure}"
            if count > len(rows):
                rows[:] = found[MATRIX + ending][:count]
                self._others(measure)["watched"] = {
                    name: x[: count + 1] for name, x in found.get(f"watched{ending}", {}).items()
                }


def result_name(key: str) -> str:
    """What the results call a trainer's metric, such as `accuracy` for `test/acc`."""
    name = re.sub(r"^(test|eval)[_/]", "", key).replace("/", "_")
    return "accuracy" if name == "acc" else name


def _is_higher(key: str, given: bool | Mapping[str, bool] | None) -> bool:
    name = result_name(key)
    is_name = re.fullmatch(r"[^\W\d][\w -]{0,39}", name) and name not in TAKEN
    require(is_name, f"measure must be a short name that results do not use already, not {key!r}")
    known = next((is_higher for pattern, is_higher in DIRECTIONS.items() if re.search(pattern, name)), None)
    stated = given.get(key) if isinstance(given, Mapping) else given
    require(known is not None or stated is not None, f"say whether a higher {name} is better: higher_is_better=")
    require(
        None in (known, stated) or known == stated, f"higher_is_better={stated} does not fit the measure {name}"
    )
    return bool(known or stated)
