"""A trained classifier's predictions, as rows with the data's own class names."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data.arrays import as_samples
from cl_replay.data.augment import pad
from cl_replay.data.axes import AXES, TOKENS, channels_first
from cl_replay.data.layout import Layout
from cl_replay.data.numpy_files import Npz, read_npy
from cl_replay.data.reading import listed
from cl_replay.data.scales import Scale
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require, require_tasks
from cl_replay.settings import describe
from cl_replay.training import checkpoints, comparison
from cl_replay.training.classifier import Classifier


def read_inputs(model: Classifier, checkpoint: dict[str, Any], path: Path) -> tuple[Tensor, list[str]]:
    """A file's samples as the model takes them, and any warnings about their scale."""
    layout, array = model.layout, _read_array(path)
    data_settings = checkpoint[checkpoints.KEY]["settings"]["data"]["init_args"]
    side = data_settings.get("pad_to")
    [x], _ = as_samples({str(path): array}, _axes_of(array, layout, side), layout.dtype)
    x = pad(x, side)
    require(
        list(x.shape[1:]) == layout.shape and (x.dtype == torch.uint8) == (layout.dtype == str(torch.uint8)),
        f"{path} holds {x.dtype} samples of shape {list(x.shape[1:])}, "
        f"but the model was trained on {layout.dtype} of shape {layout.shape}",
    )
    if layout.axes == TOKENS or (layout.scale is None and data_settings.get("benchmark")):
        return x, []
    scale = Scale(**layout.scale) if layout.scale else Scale(layout.mean, layout.std)
    return x, scale.check(f"the input {path}", [x])


def predict_samples(model: Classifier, x: Tensor, task: int | None) -> list[dict[str, Any]]:
    learned = _finished_tasks(model)
    if task is None:
        require(
            model.layout.scenario == "class", f"say which task's classes to choose from: --task 0 to {learned - 1}"
        )
    else:
        require_tasks("--task", [task], learned)
    return _predict(model, x, task or 0)


def _axes_of(array: np.ndarray, layout: Layout, side: int | None) -> str | None:
    """Those that give the model's shape. Where two would, those of the training data."""
    candidates = [axes for axes in AXES if len(axes) == array.ndim and (axes == TOKENS) == (layout.axes == TOKENS)]
    fitting = []
    for axes in candidates:
        shape = list(channels_first("", array, axes).shape[1:])
        if shape == layout.shape or (side and "H" in axes and shape[0] == layout.shape[0]):
            fitting.append(axes)
    return layout.axes if layout.axes in fitting else next(iter(fitting), None)


def predict_stream(
    model: Classifier, checkpoint: dict[str, Any], stream: TaskStream, task: int | None
) -> list[dict[str, Any]]:
    learned = _finished_tasks(model)
    tasks = range(learned) if task is None else [task]
    require_tasks("--task", tasks, learned)
    stream.setup()
    saved, settings = checkpoint[checkpoints.KEY], {"data": describe(stream)}
    comparison.check_for_inference(saved, settings)
    comparison.check_data(saved, settings, stream.fingerprint)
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


def _read_array(path: Path) -> np.ndarray:
    require(path.is_file(), f"there is no file at {path}")
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    require(path.suffix.lower() == ".npz", f"--input takes an .npy or an .npz file, not {path}")
    file = Npz(path)
    name = next(iter(file.members)) if len(file.members) == 1 else file.find("x", None) or file.find("x", "test")
    require(name, f"{path} needs an array named x; it holds {listed(file.members)}")
    return file.read(str(name))


@torch.no_grad()
def _predict(model: Classifier, x: Tensor, task: int) -> list[dict[str, Any]]:
    names = _output_names(model, task)
    scores = torch.cat([model(part, task) for part in x.split(128)])
    outputs = (~model.network.hidden[task]).nonzero().flatten()[scores.argmax(1)]
    rows: list[dict[str, Any]] = [
        {"sample": index, "prediction": names.get(output, str(output))}
        for index, output in enumerate(outputs.tolist())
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
