"""The sequence of tasks that `fit_tasks` and `train_tasks` share. They differ in how they train and measure."""

import inspect
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from more_itertools import always_iterable
from torch import nn

from cl_replay.common.devices import device_name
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
    """Trains each task's stages, measures the model after each task, and saves the run after each stage.

    A subclass does the training and measuring with one framework. Its constructor calls this one, which checks the
    data and reads the folder, and then sets the attributes below.

    Args:
        replay: A loop that has not been used yet.
        lists: `train_sets`, `test_sets` and any other list with a data set for each task, by name.
        watch: Further sets to measure, by name.
        folder: Where the results and the state are written, if anywhere.
        measure: The names of the metrics to record.

    Attributes:
        model: The model that is trained in place.
        device: Where it is trained.
        processes: How many processes train it.
        call: What must be the same for a saved run to be resumed. Its entry `code` is a `code_digest`.
        callbacks: The names of the callbacks that may change training. They are compared only with a finished
            run's, since a callback may be what stopped an unfinished one.
    """

    model: nn.Module
    device: torch.device
    processes: int
    call: dict[str, Any]
    callbacks: list[str]
    measures_ahead = False
    """Whether every task is measured from the start, and not only once it has been learned."""

    def __init__(
        self,
        replay: ReplayLoop,
        lists: dict[str, Any],
        watch: Mapping[str, Any],
        folder: str | os.PathLike[str] | None,
        measure: Keys,
    ) -> None:
        require(isinstance(replay, ReplayLoop), "replay must be a loop, such as ReplayLoop(Concurrent())")
        require(not replay.plans, "this ReplayLoop has been used: make a new one")
        self.replay, self.watch, self.keys = replay, watch, list(always_iterable(measure))
        self.train_sets, self.test_sets = lists["train_sets"], lists["test_sets"]
        self.saved = SavedRun(folder, replay)
        self.extra = self.saved.state.get("extra", {"train_seconds": 0.0})
        """Plain data that is saved and restored with the weights."""
        self.digests = {name: _digest(data) for name, data in self._checked_sets(lists).items() if self.saved.path}
        """A digest of each data set, by name. A later call may leave a set out or add one, but not change one."""
        replay.learner.expect(replay.first_task + len(self.train_sets))

    @abstractmethod
    def train(self, stage: Stage) -> None:
        """Trains the model on one stage, with a new trainer."""

    @abstractmethod
    def measure(self, data: Any, task: int) -> Mapping[str, float]:
        """Measures the model on every row of `data`. The result should have a value for each of `keys`."""

    @abstractmethod
    def log(self, values: dict[str, float]) -> None:
        """Gives a task's metrics to the latest trainer's loggers."""

    @abstractmethod
    def record(self, card: Scorecard) -> None:
        """Puts the run's settings, and any further fields of the results, into the scorecard."""

    def finish_task(self, data: Any) -> None:  # noqa: B027
        """Called with a task's training set after its last stage."""

    def weights(self) -> dict[str, Any]:
        """The entries of the model's `state_dict` that are saved."""
        return self.model.state_dict()

    def run(self, **card_options: Any) -> Scorecard:
        """Trains all tasks that the folder has not finished. `card_options` are arguments of `Scorecard`."""
        is_resumed = bool(self.saved.state)
        self.call = describe(self.call | {"seed": self.replay.memory.seed, "watched": list(self.watch)})
        if is_resumed:
            self._resume()
        card = self._scorecard(card_options)
        if self.measures_ahead and not is_resumed:
            card.start(*self._scores())
        for data in self.train_sets[self.replay.task :]:
            self._learn(data)
            self._update(card)
            if self.replay.plans[-1].trains:
                self.log(card.add(*self._scores()))
            else:
                card.skip()
            # Until now a misspelt measure could be corrected without losing the first task's training.
            self.digests["measure"] = " ".join(self.keys)
            self._save()
        self._update(card)
        card.write()
        return card

    def _checked_sets(self, lists: dict[str, Any]) -> dict[str, Any]:
        """Checks every data set that was given, and returns them by the names that messages use."""
        sets = {f"watch[{name!r}]": data for name, data in self.watch.items()}
        finished = self.saved.state["loop"]["task"] if self.saved.state else 0
        for name, given in lists.items():
            is_list = isinstance(given, list | tuple) and len(given) == len(self.train_sets) > 0
            require(
                is_list and not isinstance(given[0], Mapping),
                f"{name} must be a list with a data set for each task",
            )
            for task, data in enumerate(given):
                if data is None:
                    require(
                        name == "train_sets" and task < finished,
                        f"{name}[{task}] is None: only a task that the folder has finished needs no training set",
                    )
                else:
                    sets[f"{name}[{task}]"] = data
        if self.replay.first_task and not callable(self.replay.initial_memory):
            sets["initial_memory"] = self.replay.initial_memory
        for name, data in sets.items():
            require_samples(data, name)
        if not self.replay.with_task:
            require_same_classes(sets)
        return sets

    def _resume(self) -> None:
        saved, state = self.saved, self.saved.state
        saved.require_same(state["call"], self.call, may_lack=state["is_partial"])
        saved.require_same(state["digests"], self.digests | {"measure": " ".join(self.keys)}, may_lack=True)
        if state["is_complete"]:
            saved.require_same(state["callbacks"], {"list of callbacks": self.callbacks})
        self.digests = state["digests"] | self.digests
        saved.restore(self.model, self.train_sets)

    def _scorecard(self, options: dict[str, Any]) -> Scorecard:
        path = self.saved.path
        # A new run must not replace a `results.json`. A resumed one does, since it may be a row ahead of the state.
        folder = path.parent if path and not self.saved.state else None
        card = Scorecard(self.replay, len(self.train_sets), folder, measure=self.keys, **options)
        card.path = path and path.with_name(RESULTS)
        card.content["model.code"] = self.call["code"]
        require(len(card.matrix) == self.replay.task, "the folder's run has other measures: choose another folder")
        # Forgetting must not be a difference between two ways of measuring, so such scores are only kept in a note.
        if self.replay.task < len(self.train_sets) and self.extra.pop("has_batch_means", False):
            self.extra["notes"] = [f"An earlier release measured {card.matrix}, as means over batches."]
            card.matrix[:] = [[] for _ in card.matrix]
            self.replay.other_scores.clear()
        card.notes += self.extra.get("notes", [])
        return card

    def _learn(self, data: Any) -> None:
        start = time.perf_counter()
        for stage in self.replay.stages(data):
            self.train(stage)
            self.extra["train_seconds"] += time.perf_counter() - start
            self._save()
            start = time.perf_counter()
        self.finish_task(data)

    def _scores(self) -> tuple[dict[str, list[float]], dict[str, dict[str, float]]]:
        """The tasks' scores and the watched sets' scores, as `Scorecard.add` takes them."""
        tests = self.test_sets if self.measures_ahead else self.test_sets[: self.replay.task]
        rows = [self._measured(data, task) for task, data in enumerate(tests)]
        watched = {name: self._measured(data, 0) for name, data in self.watch.items()}
        return {name: [row[name] for row in rows] for name in rows[0]}, watched

    def _measured(self, data: Any, task: int) -> dict[str, float]:
        """Measuring changes neither the model nor any random generator."""
        with isolated(0), evaluating(self.model):
            found = self.measure(data, task)
        for key in self.keys:
            require(key in found, f"measure: the trainer has no metric {key!r}. It has {', '.join(found)}")
        return of_first_process({result_name(key): float(found[key]) for key in self.keys})

    def _update(self, card: Scorecard) -> None:
        self.record(card)
        card.facts |= {
            "device": self.device.type,
            "device_name": device_name(self.device),
            "processes": self.processes,
            "train_seconds": of_first_process(self.extra["train_seconds"]),
        }
        if sets := [item for item in self.digests.items() if item[0].startswith(("train_", "test_", "watch"))]:
            card.facts["data_fingerprint"] = checksum(sorted(sets))[:10]

    def _save(self) -> None:
        self.saved.save(
            call=self.call,
            digests=self.digests,
            callbacks={"list of callbacks": self.callbacks},
            is_complete=self.replay.task == len(self.train_sets),
            weights=self.weights(),
            extra=self.extra,
        )


def code_digest(*objects: Any) -> str:
    """A digest of the source of these functions and of these objects' classes, without the rest of their files."""
    texts = []
    for each in filter(None, objects):
        for code in [each] if inspect.isroutine(each) else type(each).__mro__:
            texts.append(code.__qualname__)
            with suppress(OSError, TypeError):  # It may be from a notebook, or not be Python.
                if "site-packages" not in inspect.getfile(code):
                    texts.append(inspect.getsource(code))
    return checksum(texts)[:10]


def _digest(data: Any) -> str:
    """A digest of every sample in a data set."""
    with isolated(0):
        return sha256(as_text(data[row]).encode() for row in range(len(data)))[:10]
