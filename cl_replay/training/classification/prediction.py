"""A trained classifier's predictions, as rows with the data's own class names."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data.augment import pad
from cl_replay.data.image_files import in_batches
from cl_replay.data.readers.arrays import as_samples
from cl_replay.data.readers.axes import TOKENS, axes_like
from cl_replay.data.readers.folder_layout import is_image
from cl_replay.data.readers.image_folder import read_unlabelled
from cl_replay.data.readers.numpy_files import Npz, read_npy
from cl_replay.data.readers.reading import Reading, listed
from cl_replay.data.task_stream import TaskStream
from cl_replay.data.transforms import Transforms
from cl_replay.errors import require, require_tasks
from cl_replay.settings import describe
from cl_replay.training import checkpoints, comparison
from cl_replay.training.classifier import Classifier


def read_inputs(model: Classifier, checkpoint: dict[str, Any], path: Path) -> tuple[Tensor, list[str], list[str]]:
    """The samples as the model takes them, their files if they are images, and any warnings."""
    layout, form = model.layout, model.layout.sample_form()
    data_settings = checkpoint[checkpoints.KEY]["settings"]["data"]["init_args"]
    require(path.exists(), f"there is no file or folder at {path}")
    files: list[str] = []
    warnings: list[str] = []
    if path.is_file() and not is_image(path):
        array = _read_array(path)
        axes = axes_like(array, form.shape, form.axes)
    else:
        transform = Transforms(layout.test_transform, "data.test_transform") if layout.test_transform else None
        reading = Reading(like=form, lazy=data_settings.get("lazy"), test_transform=transform)
        array, files, warnings = read_unlabelled(path, reading)
        if reading.lazy:
            return array, files, warnings + layout.training_scale().check(f"the input {path}", [array])
        axes = "NHWC" if array.ndim == 4 else "NHW"
    [x], _ = as_samples({str(path): array}, axes, layout.dtype)
    x = pad(x, data_settings.get("pad_to"))
    require(
        list(x.shape[1:]) == layout.shape and (x.dtype == torch.uint8) == (layout.dtype == str(torch.uint8)),
        f"{path} holds {x.dtype} samples of shape {list(x.shape[1:])}, "
        f"but the model was trained on {layout.dtype} of shape {layout.shape}",
    )
    if layout.axes == TOKENS or (layout.scale is None and data_settings.get("benchmark")):
        return x, files, warnings
    return x, files, warnings + layout.training_scale().check(f"the input {path}", [x])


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
        if not len(y):
            continue  # An inherited task whose test set is gone.
        names = _output_names(model, number)
        for row, label in zip(_predict(model, x, number), y.tolist(), strict=True):
            rows.append({"task": number, **row, "label": names[label]})
    require(rows, f"the test set of task {task} is gone")
    return rows


def _finished_tasks(model: Classifier) -> int:
    count = model.cursor.task
    require(model.learned_tasks(count), "there is nothing to predict: this model has not finished training a task")
    model.network.reveal(count - 1)
    return count


def _read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    require(
        path.suffix.lower() == ".npz",
        f"--input takes an image, a folder of them, or an .npy or .npz file, not {path}",
    )
    file = Npz(path)
    name = next(iter(file.members)) if len(file.members) == 1 else file.find("x", None) or file.find("x", "test")
    require(name, f"{path} needs an array named x; it holds {listed(file.members)}")
    return file.read(str(name))


@torch.no_grad()
def _predict(model: Classifier, x: Tensor, task: int) -> list[dict[str, Any]]:
    names = class_names(model, task)
    scores = torch.cat([model(part.to(model.device), task).cpu() for part in in_batches(x, 128)])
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
