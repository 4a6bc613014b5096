"""Exports a trained classifier to a file that runs without this package, from raw samples to scores."""

import copy
import importlib.util
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from more_itertools import first
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop

from cl_replay.common.files import atomic_file, write_text
from cl_replay.data.tables import serving
from cl_replay.errors import UsageError, require
from cl_replay.inference.prediction import class_names, settle_task
from cl_replay.training.classification.method import Method
from cl_replay.training.classifier import Classifier


class Standalone(nn.Module):
    """The module that is exported.

    It pads the samples, runs the network with the weights that evaluation uses, and applies the first readout. It
    returns the scores of one task's classes.
    """

    outputs: Tensor

    def __init__(self, method: Method, task: int) -> None:
        super().__init__()
        with method.evaluation_weights():
            self.network = copy.deepcopy(method.network).cpu().eval().requires_grad_(False)
        self.network.to(memory_format=torch.contiguous_format)  # torch.export.save warns of any other layout.
        name, self.readout = first(method.readouts.items())
        fitted = method.fitted.get(name, {})
        self.keys, self.task = list(fitted), task
        self.fitted = nn.ParameterList(nn.Parameter(value.cpu(), requires_grad=False) for value in fitted.values())
        self.register_buffer("outputs", (~self.network.hidden[task]).nonzero().flatten())

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and list(x.shape[1:]) != (shape := self.network.sample_shape):
            x = center_crop(x.float(), shape[1:])  # To a larger size, this pads with zeros as `data.pad_to` does.
        fitted = dict(zip(self.keys, self.fitted, strict=True))
        features, logits = self.network(x, tasks=self.task)
        return self.readout.calibrated_scores(features, logits, fitted).index_select(1, self.outputs)


def export(model: Classifier, path: str | Path, task: int | None = None) -> dict[str, Any]:
    """Writes a trained classifier to a file, for use on the CPU.

    For a model of tables or texts, it also writes the module `<name>_inputs.py`, which encodes raw rows.

    Args:
        model: The trained classifier.
        path: The file to write. Its name ends in `.pt2` for `torch.export`, or in `.onnx`.
        task: The task whose classes to score. It is needed only if the tasks have different classes to choose from.

    Returns:
        A dict with a sample's `shape`, `dtype`, `test_transform` and `encoding`, the names of the `classes`, and
        the `files` that were written.
    """
    path, layout = Path(path).expanduser(), model.layout
    require(path.suffix in (".pt2", ".onnx"), f"the exported file must end in .pt2 or .onnx, not {path.name}")
    task = settle_task(model, task)
    dtype, shape = layout.dtype.removeprefix("torch."), layout.raw_shape
    example = torch.zeros(2, *shape, dtype=getattr(torch, dtype))
    model(model.network.example().to(example.dtype), task)  # Refuses a readout that is not fitted.
    of_any_size = dict.fromkeys([0, 1] if layout.is_text else [0], torch.export.Dim.DYNAMIC)
    try:
        program = torch.export.export(Standalone(model.method, task), (example,), dynamic_shapes=[of_any_size])
    except Exception as error:
        raise UsageError(f"torch cannot export this model: {str(error)[:300]}") from error
    _forget_source_lines(program)
    # The file holds these as JSON: among an exported program's extra files, or in an ONNX model's metadata.
    facts = {
        "classes": class_names(model, task),
        "test_transform": layout.test_transform,
        "encoding": layout.encoding,
    }
    save = _save_onnx if path.suffix == ".onnx" else _save_program
    files = [_save_encoder(facts, path)] if layout.encoding else []
    files += save(program, {key: json.dumps(value) for key, value in facts.items() if value}, path)
    return {"shape": shape, "dtype": dtype, **facts, "files": files}


def _save_encoder(facts: dict[str, Any], model: Path) -> Path:
    """Writes a copy of `serving.py` with this model's classes and encoding, and returns its path."""
    path, code = model.with_name(re.sub(r"\W", "_", model.stem) + "_inputs.py"), inspect.getsource(serving)
    is_ours = not path.exists() or path.read_bytes().startswith(code[:50].encode())
    require(is_ours, f"{path} would be lost: choose another --output")
    write_text(path, f"{code}\n\nCLASSES = {facts['classes']!a}\nENCODING = {facts['encoding']!a}\n")
    return path


def _forget_source_lines(program: torch.export.ExportedProgram) -> None:
    """Removes each operation's stack trace. Both formats would store it, with the paths of this machine."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)


def _save_program(program: torch.export.ExportedProgram, texts: dict[str, str], path: Path) -> list[Path]:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=texts)
    with atomic_file(path) as file:
        file.write(content.getbuffer())
    return [path]


def _save_onnx(program: torch.export.ExportedProgram, texts: dict[str, str], path: Path) -> list[Path]:
    require(
        importlib.util.find_spec("onnxscript"),
        "ONNX needs onnxscript: pip install '.[onnx]' in a clone of cl_replay",
    )
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    try:
        converted = torch.onnx.export(program, input_names=["samples"], output_names=["scores"], verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"torch cannot convert this model to ONNX: {str(error.__cause__ or error)[:300]}"
        ) from error
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # The conversion traces again.
    converted.model.metadata_props.update(texts)
    path.parent.mkdir(parents=True, exist_ok=True)
    # An ONNX file cannot hold 2 GB, so torch puts large weights in a second file, which the first one names.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        converted.save(Path(folder, path.name))
        data_first = sorted(Path(folder).iterdir(), reverse=True)
        return sorted(file.replace(path.with_name(file.name)) for file in data_first)
