"""The sequence of tasks that `fit_tasks` and `train_tasks` share. They differ in how they train and measure."""

import inspect
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from more_itertools import always_iterable
from torch import nn

from cl_replay.common.hashing import checksum, sha256
from cl_replay.common.seeding import isolated
from cl_replay.errors import require
from cl_replay.replay.loop.input_checks import as_text, require_same_classes, require_samples
from cl_replay.replay.loop.processes import of_first_process
from cl_replay.replay.loop.replay_loop import ReplayLoop
from cl_replay.replay.loop.saved_run import SavedRun
from cl_replay.replay.loop.scorecard import Scorecard, result_name
from cl_replay.replay.loop.stage import Stage
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.results.file import RESULTS
from cl_replay.settings.description import describe

Keys = str | Sequence[str]
Directions = bool | Mapping[str, bool] | None


class TaskSequence(ABC):
    """Checks all sets, goes on from a folder if nothing has changed, and then trains, measures and saves.

    Args:
        sets: The lists `train_sets` and `test_sets`, and any others with a set for each task.
        watch: Further sets to measure, by name.
        measure: The keys to measure.
    """

    model: nn.Module
    own: dict[str, Any]
    """The settings that the results record."""
    measures_ahead = False
    """Whether every task is measured from the start, and not only once it has been learned."""

    def __init__(
        self,
        replay: ReplayLoop,
        sets: dict[str, Any],
        watch: Mapping[str, Any],
        folder: str | os.PathLike[str] | None,
        measure: Keys,
    ) -> None:
        require(isinstance(replay, ReplayLoop), "replay must be a loop, such as ReplayLoop(Concurrent())")
        require(not replay.plans, "this ReplayLoop has been used: make a new one")
        self.replay, self.watch, self.keys = replay, watch, list(always_iterable(measure))
        self.train_sets, self.test_sets = sets["train_sets"], sets["test_sets"]
        self.saved = None if folder is None else SavedRun(Path(folder).expanduser(), replay)
        self.state = self.saved.state if self.saved else {}
        self.sets = {f"watch[{name!r}]": data for name, data in watch.items()}
        for name, own in sets.items():
            is_list = isinstance(own, list | tuple) and len(own) == len(self.train_sets) > 0
            require(
                is_list and not isinstance(own[0], Mapping), f"{name} must be a list with a data set for each task"
            )
            for task, data in enumerate(own):
                is_finished = task < self.state.get("loop", {}).get("task", 0)
                if data is not None:
                    self.sets[f"{name}[{task}]"] = data
                else:
                    require(
                        name == "train_sets" and is_finished,
                        f"{name}[{task}] is None: only a finished task in the folder needs no training set",
                    )
        if replay.first_task and not callable(replay.initial_memory):
            self.sets["initial_memory"] = replay.initial_memory
        for name, data in self.sets.items():
            require_samples(data, name)
        if not replay.with_task:
            require_same_classes(self.sets)
        replay.expect(len(self.train_sets))
        self.extra: dict[str, Any] = {"train_seconds": 0.0} | self.state.get("extra", {})
        """What is saved besides the weights and the loop."""
        self.callbacks: list[str] = []

    @abstractmethod
    def train(self, stage: Stage) -> None: ...

    @abstractmethod
    def measure(self, data: Any, task: int) -> dict[str, float]:
        """At least the values of `keys`, over every row."""

    @abstractmethod
    def log(self, values: dict[str, float]) -> None: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Further fields of the results."""

    def weights(self) -> dict[str, Any]:
        """Those to save."""
        return self.model.state_dict()

    def build(self) -> None:  # noqa: B027
        """Has the model make any layers that it makes only as training starts."""

    def run(
        self, call: dict[str, Any], digests: dict[str, str], higher_is_better: Directions, **card: Any
    ) -> Scorecard:
        """Goes on from the folder only if `call` is the same, and those of the `digests` that both calls have.

        `card` has further arguments of the scorecard.
        """
        replay, saved = self.replay, self.saved
        self._call = describe(call | {"seed": replay.memory.seed, "watched": list(self.watch)})
        self._digests = digests | {name: _digest(data) for name, data in self.sets.items() if saved}
        if saved and self.state:
            saved.require_same("call", self._call)
            saved.require_same("digests", self._digests | {"measure": " ".join(self.keys)}, may_lack=True)
            if self.state["is_complete"]:
                saved.require_same("callbacks", {"list of callbacks": self.callbacks})
            self._digests = self.state["digests"] | self._digests
            saved.restore(self.model, self.train_sets, self.build)
        # After a resume the results are written anew, since they may be a row ahead of the state.
        folder = saved.path.parent if saved and not self.state else None
        self.card = Scorecard(
            replay, len(self.train_sets), folder, measure=self.keys, higher_is_better=higher_is_better, **card
        )
        self.card.path = saved.path.with_name(RESULTS) if saved else None
        self.card.content["model.code"] = call["code"]
        self._update_card()
        require(
            len(self.card.matrix) + 1 >= len(replay.plans) - replay.first_task,
            "the folder's run has other measures",
        )
        if self.extra.get("has_batch_means") and len(self.card.matrix) < len(self.train_sets):
            self._forget_scores()
        if self.measures_ahead and not self.state:
            self.card.start(*self._scores(len(self.test_sets)))
        for task in range(len(self.card.matrix), len(self.train_sets)):
            if task == replay.task:
                self._learn(self.train_sets[task])
            self._update_card()
            if replay.plans[-1].trains:
                self.log(self.card.add(*self._scores(len(self.test_sets) if self.measures_ahead else task + 1)))
            else:
                self.card.skip()
            self._digests["measure"] = " ".join(self.keys)
            self._save()
        self._update_card()
        self.card.write()
        return self.card

    def finish_task(self, data: Any) -> None:  # noqa: B027
        """After its last stage."""

    def _forget_scores(self) -> None:
        """Forgetting must not be a difference between two ways of measuring."""
        self.extra |= {
            "has_batch_means": False,
            "notes": [f"An earlier release measured {self.card.matrix}, as means over batches."],
        }
        self.card.matrix[:] = [[] for _ in self.card.matrix]
        self.replay.other_scores.clear()

    def _learn(self, data: Any) -> None:
        start = time.perf_counter()
        for stage in self.replay.stages(data):
            self.train(stage)
            self.extra["train_seconds"] += time.perf_counter() - start
            self._save()
            start = time.perf_counter()
        self.finish_task(data)

    def _scores(self, tasks: int) -> tuple[dict[str, list[float]], dict[str, dict[str, float]]]:
        """Of the first tasks and of the watched sets. Measuring changes neither the model nor any generator."""

        def measured(data: Any, task: int) -> dict[str, float]:
            with isolated(0), evaluating(self.model):
                found = self.measure(data, task)
            for key in self.keys:
                require(key in found, f"measure: the trainer has no metric {key!r}, but {', '.join(found)}")
            return of_first_process({result_name(key): float(found[key]) for key in self.keys})

        rows = [measured(data, task) for task, data in enumerate(self.test_sets[:tasks])]
        watched = {name: measured(data, 0) for name, data in self.watch.items()}
        return {name: [row[name] for row in rows] for name in rows[0]}, watched

    def _update_card(self) -> None:
        self.card.facts |= self.facts() | of_first_process({"train_seconds": self.extra["train_seconds"]})
        self.card.notes += [note for note in self.extra.get("notes", ()) if note not in self.card.notes]
        if self.saved:
            sets = {
                name: digest
                for name, digest in self._digests.items()
                if name.startswith(("train_", "test_", "watch"))
            }
            self.card.facts["data_fingerprint"] = checksum(sorted(sets.items()))[:10]

    def _save(self) -> None:
        if self.saved:
            self.saved.save(
                call=self._call,
                digests=self._digests,
                callbacks={"list of callbacks": self.callbacks},
                is_complete=len(self.card.matrix) == len(self.train_sets),
                weights=self.weights(),
                extra=self.extra,
            )


def code_digest(*objects: Any) -> str:
    """Of the text of these functions and of these objects' classes. Other lines of their files may change."""
    texts = []
    for each in filter(None, objects):
        for code in [each] if inspect.isroutine(each) else type(each).__mro__:
            texts.append(code.__qualname__)
            with suppress(OSError, TypeError):  # It may be from a notebook, or not be Python.
                if "site-packages" not in inspect.getfile(code):
                    texts.append(inspect.getsource(code))
    return checksum(texts)[:10]


def _digest(data: Any) -> str:
    """Of every sample."""
    with isolated(0):
        return sha256(as_text(data[row]).encode() for row in range(len(data)))[:10]
