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
    """Give it the scores after each task. Its rows are saved and restored with the loop's state.

    Args:
        replay: The loop, whose strategy, buffer, plans and seed are recorded.
        num_tasks: The run is complete once it has a row for each. With None, it is complete after every row.
        folder: Where to write `results.json` after each task. It may hold one only if the loop is restored
            from that run.
        settings: Whatever else decides the outcome, such as the learning rate. Reports average the runs that agree
            in these, and name the others by them.
        test_sizes: Each task's number of test samples, for `acc_pooled`.
        evaluated_on: What the scores are measured on.
        measure: The scores' name, such as `loss`, or a list of names. Reports rank by the first. Any but `accuracy`
            is shown as it is, not in percent.
        higher_is_better: Needed for a measure whose name does not say it. For several, give a dict.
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
        # A loop may have several scorecards. Each finds its rows by its settings, and then by its turn.
        name = json.dumps([evaluated_on, describe(self.settings)], sort_keys=True)
        names = {x: name if x == "accuracy" else f"{name} {x}" for x in self.directions}
        self._keys = {measure: f"{name} {replay.scorecards.count(name)}" for measure, name in names.items()}
        self.path = None if folder is None else Path(folder).expanduser() / RESULTS
        if self.path and is_first_process() and self.path.exists():
            self._continue_file(self.path)
        replay.scorecards += names.values()

    @property
    def matrix(self) -> list[list[float | None]]:
        """That of the first measure."""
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
        """`untrained`: a score for each task. `watched`: for each set, one before the first task and one a row."""
        return self.replay.other_scores.setdefault(self._keys[measure], {"untrained": [], "watched": {}})

    @checked
    def start(self, scores: Scores = (), watched: Watched | None = None) -> None:
        """Takes the scores before the first task: on all tasks, or on none, and on the watched sets."""
        require(
            not self.replay.plans, "start() is for the model before the first task: after a resume, leave it out"
        )
        for measure, (row, others) in self._by_measure(scores or dict.fromkeys(self._keys, ()), watched).items():
            require(
                self.num_tasks is None or len(row) in (0, self.num_tasks),
                f"start() takes a score for each of {self.num_tasks} tasks, not {len(row)}",
            )
            self._others(measure).update(untrained=row, watched={name: [score] for name, score in others.items()})

    @checked
    def add(self, accuracies: Scores, watched: Watched | None = None) -> dict[str, float]:
        """Takes a score for each task so far, or for all, and any watched sets'. Returns the values to log."""
        given, task = self._by_measure(accuracies, watched), self._next_task()
        is_latest = task + 1 == self.replay.task == len(self.replay.plans) - self.replay.first_task
        for measure, (row, others) in given.items():
            known = self._others(measure)["watched"]
            require(
                not known or known.keys() == others.keys(),
                f"give watched= the same sets each time: {', '.join(known)}",
            )
            # Only its length says to which task a late row belongs.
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
        """The metrics after the latest row. Undefined ones are None."""
        known, values = self.facts | self._scores(), {}
        for metric in metrics_of([known]):
            # A metric that takes a further field exists if that is known. Any other must hold in every scenario.
            if metric.stored and (metric.also_takes in known if metric.also_takes else not metric.only_in):
                matrix = torch.from_numpy(np.array(known[metric.matrix] or [[None]], float))  # None becomes NaN.
                values[metric.key] = float(metric.of(matrix, known))
        return {key: None if math.isnan(value) else value for key, value in values.items()}

    def results(self) -> dict[str, Any]:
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
        """As the results hold them. A further measure's fields end in its name."""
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
        if self.path and is_first_process():
            write_json(self.path, self.results())

    def _continue_file(self, path: Path) -> None:
        """Takes the rows from the restored run's own file, which may have been written after the state."""
        found, replay = results_in(path.parent), self.replay
        require(
            found and replay.is_restored and replay.plans,
            f"{path} would be lost: choose another folder, or first load the state of its run into the loop",
        )
        count, expected = min(len(found[MATRIX]), replay.task), json.loads(json.dumps(self.results()))
        width = min((len(rows[0]) for rows in (found[MATRIX], self.matrix) if rows), default=0)
        require(
            all(found.get(key) == expected.get(key) for key in SAME)
            and found.get("plans", [])[: replay.first_task + count] == self._plans(count)
            and all(
                theirs[:width] == ours[:width]
                for theirs, ours in zip(found[MATRIX][:count], self.matrix, strict=False)
            )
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
