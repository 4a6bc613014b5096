"""Data for a model that has been trained already: read to fit it, with its classes matched to the known ones."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from more_itertools import all_unique
from torch import Tensor

from cl_replay.data.layout import Layout
from cl_replay.data.readers.axes import TOKENS
from cl_replay.data.readers.reading import listed
from cl_replay.data.summary import Summary
from cl_replay.data.tasks import Task
from cl_replay.errors import require


@dataclass
class Increment:
    known: Layout

    def check_settings(self, scenario: str | None, kind: str, blurry: float, side: int | None) -> None:
        before, shape = self.known.scenario, self.known.sample_form().shape
        require(scenario in (None, before), f"the run's scenario is {before}, and must stay so")
        require(kind == "split" and not blurry, "data.kind and data.blurry are not for an extension")
        require(
            side is None or shape[1:] == [side, side],
            f"data.image_size cannot change: the model takes samples of shape {shape}",
        )

    def check_samples(self, parts: list[Tensor]) -> list[str]:
        """Refuses samples that the model cannot take. Returns any warnings."""
        known, x = self.known, parts[0]
        require(
            (list(x.shape[1:]), str(x.dtype)) == (known.shape, known.dtype),
            f"the new data has {x.dtype} samples of shape {list(x.shape[1:])}, "
            f"but the model was trained on {known.dtype} of shape {known.shape}",
        )
        has_scale = known.axes != TOKENS and not known.encoding and (known.scale or not known.from_benchmark)
        return known.training_scale().check("the new data", parts) if has_scale else []

    def assign_outputs(self, tasks: list[Task], summary: Summary, is_ordered: bool) -> list[list[int]]:
        """`summary` is told how the classes were matched. `is_ordered` says that the user chose their order."""
        known, rows = self.known, []
        scenario, count = known.scenario, known.output_count
        by_name = dict(zip(chain(*known.names), chain(*known.outputs), strict=True))
        names, before = [name for task in tasks for name in task.names], set(by_name)
        if scenario != "task":
            require_matchable(names, by_name)
            for name in names:
                require(
                    by_name.get(name) not in (known.retired or ()),
                    f"the class {name} is retired: drop it from the new data",
                )
        for task in tasks:
            new = [name for name in task.names if name not in by_name]
            if scenario == "task":
                require(len(task.names) > 1, "one class is always right in the task scenario")
                by_name = {}
            elif scenario == "domain" and new == task.names and not task.name:
                shared = len(by_name) > count or len(known.outputs) == 1
                require(
                    shared and len(new) == count,
                    f"in the domain scenario the classes {listed(new)} must be known, or {count} new ones",
                )
                _say_matching(new, by_name, summary, is_ordered)
                by_name |= {name: output for output, name in enumerate(new)}
            elif scenario == "domain" and new:
                summary.warnings.append(
                    f"The new classes {listed(new)} get outputs of their own, beside {listed(by_name)}. "
                    "If one is a known class under another name, rename it."
                )
            for name in task.names:
                if name not in by_name:
                    by_name[name], count = count, count + 1
            rows.append([by_name[name] for name in task.names])
            require(
                all_unique(rows[-1]),
                f"some of the classes {listed(task.names)} share an output, so one task cannot tell them apart",
            )
        added, shared_names = sorted(set(names) - before), sorted(set(names) & before)
        summary.notes.append(f"New classes: {listed(added)}. Known ones: {listed(shared_names)}.")
        return rows


def _say_matching(new: list[str], by_name: dict[str, int], summary: Summary, is_ordered: bool) -> None:
    first_names = {output: name for name, output in reversed(by_name.items())}
    old = map(first_names.get, range(len(new)))
    matching = f"The new classes {listed(new, 20)} take the outputs of {listed(old, 20)}, in this order."
    if is_ordered:
        summary.notes.append(matching)
    else:
        summary.warnings.append(
            f"{matching} That order is arbitrary: to choose another, list them in data.class_order, "
            "or relabel a benchmark's."
        )


def require_matchable(names: list[str], known: Collection[str]) -> None:
    spellings = {_letters(name): name for name in known}
    for name in names:
        like = spellings.get(_letters(name), name)
        require(name in known or like == name, f"is the new class {name!r} the known {like!r}? Rename it")
    unnamed, were_unnamed = (all(name.lstrip("-").isdecimal() for name in each) for each in (names, known))
    require(
        unnamed == were_unnamed or not set(known).isdisjoint(names),
        f"classes are matched by name, but the run has {listed(known, 3)} and the new data {listed(names, 3)}: "
        "name both alike, for example by an array `classes`",
    )


def _letters(name: str) -> str:
    """The same for names that differ only in case, spaces or hyphens, or in how they write a number."""
    if re.fullmatch(r"-?\d+(\.0*)?", name.strip()):
        return str(int(name.partition(".")[0]))
    return name.casefold().strip().replace("_", " ").replace("-", " ")
