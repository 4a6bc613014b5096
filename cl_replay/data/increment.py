"""Data for a model that has been trained already: read to fit it, with its classes matched to the known ones."""

import re
from dataclasses import replace

from torch import Tensor

from cl_replay.data.layout import Layout
from cl_replay.data.readers.axes import TOKENS
from cl_replay.data.readers.reading import Reading, listed
from cl_replay.data.scales import Scale
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Task
from cl_replay.errors import require


class Increment(TaskStream):
    """Set `known`, and `first_task` to the number of its tasks, before `setup`."""

    known: Layout

    def clean_tasks(self) -> tuple[list[Task], str]:
        known = self.known
        require(
            self.scenario in (None, known.scenario), f"the run's scenario is {known.scenario}, and must stay so"
        )
        require(self.kind == "split" and not self.blurry, "data.kind and data.blurry are not for an extension")
        side = self.image_size
        require(
            side is None or known.sample_form().shape[1:] == [side, side],
            f"data.image_size cannot change: the model takes samples of shape {known.sample_form().shape}",
        )
        tasks, _ = super().clean_tasks()
        x = tasks[0].train.x
        require(
            (list(x.shape[1:]), str(x.dtype)) == (known.shape, known.dtype),
            f"the new data has {x.dtype} samples of shape {list(x.shape[1:])}, "
            f"but the model was trained on {known.dtype} of shape {known.shape}",
        )
        if known.axes != TOKENS and (known.scale or not known.from_benchmark):
            self.summary.warnings += known.training_scale().check("the new data", [task.train.x for task in tasks])
        return tasks, known.scenario

    def _task_count(self) -> int | None:
        return self.num_tasks or (None if self.classes_per_task else 1)

    def _reading(self) -> Reading:
        reading = super()._reading()
        return replace(reading, like=self.known.sample_form()) if hasattr(self, "known") else reading

    def _standardization(self, scale: Scale, first_task: Tensor) -> tuple[list[float], list[float]]:
        return self.known.mean, self.known.std

    def _assign_outputs(self, tasks: list[Task], scenario: str) -> list[list[int]]:
        known, rows = self.known, []
        by_name = {
            n: u for pair in zip(known.names, known.outputs, strict=True) for n, u in zip(*pair, strict=True)
        }
        count = max(map(max, known.outputs)) + 1
        if scenario != "task":
            self._require_matchable([name for task in tasks for name in task.names], by_name)
        for task in tasks:
            require(scenario != "task" or len(task.names) > 1, "one class is always right in the task scenario")
            if scenario == "domain" and by_name.keys().isdisjoint(task.names):
                shared = len(by_name) > count or len(known.outputs) == 1
                require(
                    shared and len(task.names) == count,
                    f"in the domain scenario the classes {listed(task.names)} must be known, or {count} new ones",
                )
                self._say_matching(task.names, by_name)
                by_name |= {name: output for output, name in enumerate(task.names)}
            elif scenario == "domain" and (new := [name for name in task.names if name not in by_name]):
                self.summary.warnings.append(
                    f"The new classes {listed(new)} get outputs of their own, beside {listed(by_name)}. "
                    "If one is a known class under another name, rename it."
                )
            by_name = {} if scenario == "task" else by_name
            for name in task.names:
                if name not in by_name:
                    by_name[name], count = count, count + 1
            rows.append([by_name[name] for name in task.names])
            require(
                len(set(rows[-1])) == len(rows[-1]),
                f"some of the classes {listed(task.names)} share an output, so one task cannot tell them apart",
            )
        names, before = (
            {name for task in tasks for name in task.names},
            {name for own in known.names for name in own},
        )
        self.summary.notes.append(
            f"New classes: {listed(sorted(names - before))}. Known ones: {listed(sorted(names & before))}."
        )
        return rows

    def _say_matching(self, names: list[str], by_name: dict[str, int]) -> None:
        first_names = {output: name for name, output in reversed(by_name.items())}
        old = [first_names[output] for output in range(len(names))]
        matching = f"The new classes {listed(names, 20)} take the outputs of {listed(old, 20)}, in this order."
        if self.class_order:
            self.summary.notes.append(matching)
        else:
            remedy = "relabel them" if self.benchmark is not None else "list them in data.class_order"
            self.summary.warnings.append(f"{matching} That order is arbitrary: to choose another, {remedy}.")

    def _require_matchable(self, names: list[str], known: dict[str, int]) -> None:
        spellings = {_letters(name): name for name in known}
        for name in names:
            like = spellings.get(_letters(name), name)
            require(
                name in known or like == name,
                f"is the new class {name!r} the known {like!r}? Rename it",
            )
        unnamed, were_unnamed = (all(name.lstrip("-").isdecimal() for name in each) for each in (names, known))
        require(
            unnamed == were_unnamed or not known.keys().isdisjoint(names),
            f"classes are matched by name, but the run has {listed(known, 3)} and the new data {listed(names, 3)}: "
            "name both alike, for example by an array `classes`",
        )


def _letters(name: str) -> str:
    """The same for names that differ only in case, spaces or hyphens, or in how they write a number."""
    if re.fullmatch(r"-?\d+(\.0*)?", name.strip()):
        return str(int(name.partition(".")[0]))
    return name.casefold().strip().replace("_", " ").replace("-", " ")
