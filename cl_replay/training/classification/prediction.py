"""A trained classifier's predictions, as rows with the data's own class names."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data.arrays import as_samples, read_npy, read_npz
from cl_replay.data.task_stream import TaskStream, pad
from cl_replay.errors import require, require_tasks
from cl_replay.settings import describe
from cl_replay.training import checkpoints
from cl_replay.training.classifier import Classifier


def predict_file(
    model: Classifier, checkpoint: dict[str, Any], path: Path, task: int | None
) -> list[dict[str, Any]]:
    layout, learned = model.layout, _finished_tasks(model)
    if task is None:
        require(layout.scenario == "class", f"say which task's classes to choose from: --task 0 to {learned - 1}")
    else:
        require_tasks("--task", [task], learned)
    data_settings = checkpoint[checkpoints.KEY]["settings"]["data"]["init_args"]
    [x] = as_samples({str(path): _read_samples(path)}, bytes_if_exact=layout.dtype == str(torch.uint8))
    x = pad(x, data_settings.get("pad_to"))
    require(
        list(x.shape[1:]) == layout.shape and x.is_floating_point() == ("float" in layout.dtype),
        f"{path} holds {x.dtype} samples of shape {list(x.shape[1:])}, "
        f"but the model was trained on {layout.dtype} of shape {layout.shape}",
    )
    return _predict(model, x, task or 0)


def predict_stream(
    model: Classifier, checkpoint: dict[str, Any], stream: TaskStream, task: int | None
) -> list[dict[str, Any]]:
    learned = _finished_tasks(model)
    tasks = range(learned) if task is None else [task]
    require_tasks("--task", tasks, learned)
    stream.setup()
    checkpoints.compare_run(checkpoint, {"data": describe(stream)}, stream.fingerprint, only="data")
    rows = []
    for number in tasks:
        x, y = stream.test[number]
        names = _output_names(model, number)
        for row, label in zip(_predict(model, x, number), y.tolist(), strict=True):
            rows.append({"task": number, **row, "label": names[label]})
    return rows


def _finished_tasks(model: Classifier) -> int:
    count = model.cursor.task
    require(model.learned_tasks(count), "there is nothing to predict: this model has not finished training a task")
    model.network.reveal(count - 1)
    return count


def _read_samples(path: Path) -> np.ndarray:
    require(path.is_file(), f"there is no file at {path}")
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    arrays, found = read_npz(path, ("x", "x_test"))
    require(arrays, f"{path} needs an array named x; it holds {', '.join(found)}")
    return arrays["x" if "x" in arrays else "x_test"]


@torch.no_grad()
def _predict(model: Classifier, x: Tensor, task: int) -> list[dict[str, Any]]:
    names = _output_names(model, task)
    scores = torch.cat([model(part, task) for part in x.split(128)])
    outputs = (~model.network.hidden[task]).nonzero().flatten()[scores.argmax(1)]
    rows: list[dict[str, Any]] = [
        {"sample": index, "prediction": names[output]} for index, output in enumerate(outputs.tolist())
    ]
    if model.method.readouts[model.readout_names[0]].gives_logits:
        column, values = "probability", scores.softmax(1).amax(1)
    else:
        column, values = "score", scores.amax(1)
    return [row | {column: round(value, 6)} for row, value in zip(rows, values.tolist(), strict=True)]


def _output_names(model: Classifier, task: int) -> dict[int, str]:
    """Where tasks share an output, it takes its name from `task`."""
    layout = model.layout
    return {
        output: name
        for number in (*range(len(layout.outputs)), task)
        for output, name in zip(layout.outputs[number], layout.names[number], strict=True)
    }
