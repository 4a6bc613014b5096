"""A trained classifier's predictions, with the data's own class names."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cl_replay.checkpoints import comparison
from cl_replay.checkpoints.run_state import RunState
from cl_replay.data.image_files import in_batches
from cl_replay.data.inputs import Inputs
from cl_replay.data.seen import sample_hashes
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import listed, require, require_tasks
from cl_replay.settings.description import describe
from cl_replay.training.classifier import Classifier

Table = dict[str, Any]
"""The values of each column, by its heading."""


def settle_task(model: Classifier, task: int | None) -> int:
    """Returns the task whose classes to choose from. `task` may be None if all tasks have the same ones."""
    tasks = _chosen_tasks(model, task)
    choices = {tuple(class_names(model, each)) for each in tasks}
    require(len(choices) == 1, f"say which task's classes to choose from: --task 0 to {tasks[-1]}")
    return tasks[0]


def class_names(model: Classifier, task: int) -> list[str]:
    """Returns the name of the class for each of the scores that the model gives for `task`."""
    names, is_hidden = _output_names(model, task), model.network.hidden[task].tolist()
    return [names.get(output, str(output)) for output, hidden in enumerate(is_hidden) if not hidden]


def retired_names(model: Classifier) -> list[str]:
    return sorted({name for name, output in model.layout.named_outputs if output in model.network.retired})


@torch.no_grad()
def scores_of(model: Classifier, x: Tensor, task: int) -> Tensor:
    batch_size = 128 if x.ndim > 2 or model.layout.is_text else 4096
    return torch.cat([model(part.to(model.device), task).cpu() for part in in_batches(x, batch_size)])


def predictions(model: Classifier, samples_by_task: dict[int, Tensor]) -> Table:
    """Returns a table with each sample's predicted class, and that class's probability or score."""
    table: Table = defaultdict(list)
    gives_logits = model.method.gives_logits(model.readout_names[0])
    for task, x in samples_by_task.items():
        names, scores = class_names(model, task), scores_of(model, x, task)
        values = (scores.softmax(1) if gives_logits else scores).amax(1)
        table["prediction"] += [names[best] for best in scores.argmax(1).tolist()]
        table["probability" if gives_logits else "score"] += [round(value, 6) for value in values.tolist()]
    return table


def read_test_set(model: Classifier, saved: RunState, stream: TaskStream, task: int | None) -> Inputs:
    """Returns the run's own test samples of `task`, or of all finished tasks.

    In an extension, an earlier task's test files may be gone. That task is then left out, with a warning.
    """
    tasks = _chosen_tasks(model, task)
    stream.setup()
    comparison.check_for_inference(saved, {"data": describe(stream)}, stream.fingerprint)
    names: Table = defaultdict(list)
    labels: list[str] = []
    for number in tasks:
        y, name_of = stream.test[number].y.tolist(), _output_names(model, number)
        labels += [name_of[output] for output in y]
        names["task"] += [number] * len(y)
        if stream.reading.id:
            names["id"] += stream.test[number].ids.tolist()
        names["sample"] += range(len(y))
    require(labels, "the run has no test rows, or they are gone: give rows as --input")
    gone = sorted(set(tasks) - set(names["task"]))
    warnings = [f"There is no test data of task {listed(gone)}."] if gone else []
    return Inputs(Samples.joined([stream.test[number] for number in tasks]).x, warnings, names, labels)


def repeated_rows(test_set: Inputs, encoding: dict[str, Any] | None) -> list[bool]:
    """Marks the rows of a run's test set that an earlier task has too, as when each month's file repeats the last.

    A row that occurs several times within its task counts as a common case, and not as a repeat.
    """
    tasks = test_set.shown["task"]
    hashes, ids = sample_hashes([test_set.x], encoding).tolist(), test_set.shown.get("id", [""] * len(tasks))
    rows = list(zip(zip(hashes, test_set.labels, ids, strict=True), tasks, strict=True))
    counts, first_task = Counter(rows), dict(reversed(rows))
    return [first_task[row] < task and counts[row, task] == 1 for row, task in rows]


def _chosen_tasks(model: Classifier, task: int | None) -> Sequence[int]:
    """Returns the task that is named, or else all finished tasks."""
    model.on_predict_start()
    tasks = range(model.cursor.task) if task is None else [task]
    require_tasks("--task", tasks, model.cursor.task)
    return tasks


def _output_names(model: Classifier, task: int) -> dict[int, str]:
    """Returns each output's class name. Where tasks share an output, it gets the name that it has in `task`."""
    layout = model.layout
    names = {output: name for name, output in layout.named_outputs}
    return names | dict(zip(layout.outputs[task], layout.names[task], strict=True))
