"""Assigns one of the network's outputs to each class of each task."""

from itertools import chain

from more_itertools import all_equal, all_unique

from cl_replay.data.layout import Layout
from cl_replay.data.readers.benchmark import MIXED
from cl_replay.data.source import Source
from cl_replay.data.tasks import Task
from cl_replay.errors import listed, require


def shared_heads(tasks: list[Task], scenario: str) -> list[int] | None:
    """Returns each task's head if a benchmark gives several tasks the same task label, and otherwise None."""
    numbers: dict[int | None, int] = {}
    heads = [numbers.setdefault(task.head, len(numbers)) for task in tasks]
    require(
        scenario != "task" or MIXED not in numbers,
        "an experience has several task labels, but one task has one head: "
        "split it by task label, or set data.scenario to class or domain",
    )
    return heads if scenario == "task" and None not in numbers and len(numbers) < len(tasks) else None


def first_outputs(source: Source, tasks: list[Task], scenario: str) -> list[list[int]]:
    """Returns the output of each class of each task, for a run that extends no other."""
    heads = shared_heads(tasks, scenario) or range(len(tasks))
    require(
        scenario != "class" or not source.reuses_labels,
        "this benchmark's tasks reuse their labels, so data.scenario must be task or domain",
    )
    choices: dict[int, set[int]] = {}
    for head, task in zip(heads, tasks, strict=True):
        choices.setdefault(0 if scenario == "class" else head, set()).update(task.classes)
    require(
        min(map(len, choices.values())) > 1,
        f"a task with one class is always right in the {scenario} scenario: "
        "give each task more classes, or lower data.num_tasks",
    )
    first, *others = tasks
    has_own_classes = set(first.classes).isdisjoint(chain(*(task.classes for task in others)))
    if scenario == "domain" and has_own_classes and not first.name:
        # Each task's j-th class shares output j.
        sizes = [len(task.classes) for task in tasks]
        require(all_equal(sizes), f"the domain scenario needs as many classes in each task, not {sizes}")
        # A benchmark's classes count by their labels, since the order of its samples means nothing.
        return [list(map((x.classes if x.head is None else sorted(x.classes)).index, x.classes)) for x in tasks]
    outputs: dict[tuple[int, int], int] = {}
    return [
        [outputs.setdefault((head if scenario == "task" else 0, label), len(outputs)) for label in task.classes]
        for head, task in zip(heads, tasks, strict=True)
    ]


def further_outputs(known: Layout, source: Source, tasks: list[Task]) -> list[list[int]]:
    """Returns the outputs for an extension's tasks. Their classes are matched to the `known` ones by name."""
    by_name, count, rows = dict(known.named_outputs), known.output_count, []
    named = [[source.names[label] for label in task.classes] for task in tasks]
    every = set(chain(*named))
    source.summary.notes.append(
        f"New classes: {listed(sorted(every - by_name.keys()))}. "
        f"Known ones: {listed(sorted(every & by_name.keys()))}."
    )
    if known.scenario != "task":
        require_matchable(every, set(by_name))
    for task, names in zip(tasks, named, strict=True):
        if known.scenario == "task":
            require(len(names) > 1, "one class is always right in the task scenario")
            by_name = {}
        new = [name for name in names if name not in by_name]
        if known.scenario == "domain" and new == names and not task.name:
            require(
                len(names) == count and (len(by_name) > count or len(known.outputs) == 1),
                f"in the domain scenario the classes {listed(names)} must be known, or {count} new ones",
            )
            source.summary.warnings.append(
                f"The new classes {listed(names, 20)} take the outputs of {listed(known.names[0], 20)}. "
                "That order is arbitrary unless data.class_order gives it."
            )
            by_name |= zip(names, known.outputs[0], strict=True)
        else:
            by_name |= {name: output for output, name in enumerate(new, count)}
            count += len(new)
        rows.append(row := [by_name[name] for name in names])
        retired = [name for name in names if by_name[name] in (known.retired or ())]
        require(not retired, f"the class {listed(retired)} is retired: drop it from the new data")
        require(all_unique(row), f"some of the classes {listed(names)} share an output, so no task can have both")
    return rows


def require_matchable(names: set[str], known: set[str]) -> None:
    """Refuses data whose classes are only numbers when the model's have names, and the other way round."""
    unnamed, were_unnamed = (all(name.lstrip("-").isdecimal() for name in each) for each in (names, known))
    require(
        unnamed == were_unnamed or names & known,
        f"classes are matched by name, but the run has {listed(known, 3)} and the new data {listed(names, 3)}: "
        "name both alike, for example by an array `classes`",
    )
