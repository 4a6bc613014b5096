"""A trained classifier's predictions, as rows with the data's own class names."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cl_replay.checkpoints import comparison
from cl_replay.checkpoints.run_state import RunState
from cl_replay.data.image_files import in_batches
from cl_replay.data.inputs import Inputs
from cl_replay.data.readers.reading import listed
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.errors import require, require_tasks
from cl_replay.settings.description import describe
from cl_replay.training.classifier import Classifier


def predict_samples(model: Classifier, x: Tensor, task: int | None) -> list[dict[str, Any]]:
    return _predict(model, x, settle_task(model, task))


def settle_task(model: Classifier, task: int | None) -> int:
    """The task whose classes to choose from, which may go unsaid where all tasks have the same."""
    learned, layout = _finished_tasks(model), model.layout
    if task is not None:
        require_tasks("--task", [task], learned)
        return task
    others = range(learned if layout.scenario != "class" else 0)
    is_one = all(class_names(model, other) == class_names(model, 0) for other in others)
    require(is_one, f"say which task's classes to choose from: --task 0 to {learned - 1}")
    return 0


def class_names(model: Classifier, task: int) -> list[str]:
    """For each of the scores that the model gives for `task`."""
    names = _output_names(model, task)
    return [names.get(output, str(output)) for output in (~model.network.hidden[task]).nonzero().flatten().tolist()]


def predict_stream(
    model: Classifier, saved: RunState, stream: TaskStream, task: int | None
) -> list[dict[str, Any]]:
    rows = []
    for number, x, labels in _test_sets(model, saved, stream, task):
        ids = stream.test_ids[number] or [""] * len(labels)
        for row, label, own in zip(_predict(model, x, number), labels, ids, strict=True):
            rows.append({"task": number, **({"id": own} if stream.id else {}), **row, "label": label})
    return rows


def own_test_set(model: Classifier, saved: RunState, stream: TaskStream, task: int | None) -> Inputs:
    """The test samples of `task`, or of all tasks."""
    tests = _test_sets(model, saved, stream, task)
    x = Samples.joined([Samples(x, torch.zeros(len(x))) for _, x, _ in tests]).x
    rows = [(number, sample, label) for number, _, labels in tests for sample, label in enumerate(labels)]
    tasks, samples, labels = map(list, zip(*rows, strict=True))
    gone = sorted(set(range(model.cursor.task)) - set(tasks)) if task is None else []
    warnings = [f"There is no test data of task {listed(gone)}."] * bool(gone)
    names = {"task": tasks, "sample": samples}
    if stream.id:
        names["id"] = [each for number, _, own in tests for each in stream.test_ids[number] or [""] * len(own)]
    return Inputs(x, warnings, names, labels)


def retired_names(model: Classifier) -> list[str]:
    pairs = zip(chain(*model.layout.names), chain(*model.layout.outputs), strict=True)
    return sorted({name for name, output in pairs if output in model.network.retired})


def _test_sets(
    model: Classifier, saved: RunState, stream: TaskStream, task: int | None
) -> list[tuple[int, Tensor, list[str]]]:
    """Each task with its samples and their classes, but for an inherited one whose test set is gone."""
    learned = _finished_tasks(model)
    tasks = range(learned) if task is None else [task]
    require_tasks("--task", tasks, learned)
    stream.encoding = model.layout.encoding
    stream.setup()
    comparison.check_for_inference(saved, {"data": describe(stream)})
    comparison.check_data(saved, stream.source, stream.fingerprint)
    tests = []
    for number in tasks:
        (x, y), names = stream.test[number], _output_names(model, number)
        tests += [(number, x, [names[label] for label in y.tolist()])] * bool(len(y))
    require(tests, f"the test set of task {listed(tasks)} is gone")
    return tests


def _finished_tasks(model: Classifier) -> int:
    count = model.cursor.task
    model.require_finished_task()
    model.network.reveal(count - 1)
    return count


@torch.no_grad()
def scores_of(model: Classifier, x: Tensor, task: int) -> Tensor:
    return torch.cat([model(part.to(model.device), task).cpu() for part in in_batches(x, 128)])


def _predict(model: Classifier, x: Tensor, task: int) -> list[dict[str, Any]]:
    names, scores = class_names(model, task), scores_of(model, x, task)
    gives_logits = model.method.readouts[model.readout_names[0]].gives_logits
    column, values = ("probability", scores.softmax(1)) if gives_logits else ("score", scores)
    return [
        {"sample": index, "prediction": names[best], column: round(value, 6)}
        for index, (best, value) in enumerate(zip(scores.argmax(1).tolist(), values.amax(1).tolist(), strict=True))
    ]


def _output_names(model: Classifier, task: int) -> dict[int, str]:
    """Where tasks share an output, it takes its name from `task`."""
    layout = model.layout
    return {
        output: name
        for number in (*range(len(layout.outputs)), task)
        for output, name in zip(layout.outputs[number], layout.names[number], strict=True)
    }
