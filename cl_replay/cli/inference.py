"""The commands that train nothing: `test`, `predict`, `export` and `samples`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from cl_replay import training
from cl_replay.cli.parser import StreamCLI
from cl_replay.cli.trainers import inference_trainer
from cl_replay.data import TaskStream
from cl_replay.devices import device_name
from cl_replay.errors import require
from cl_replay.files import csv_text, write_text
from cl_replay.reporting.tables import spreadsheet_text
from cl_replay.settings import describe
from cl_replay.training import Classifier
from cl_replay.training.checkpoints import KEY, read_checkpoint
from cl_replay.training.classification.prediction import predict_samples, predict_stream, read_inputs
from cl_replay.training.comparison import check_for_inference
from cl_replay.training.results import format_metrics


def test(arguments: list[str]) -> None:
    cli = StreamCLI("test", "Measure a checkpoint on every task that it has learned.", arguments)
    require(cli.config["ckpt_path"], "cl-replay test needs --ckpt_path")
    model, stream = cli.build("model"), cli.build("data")
    precision = _weights_precision(read_checkpoint(cli.config["ckpt_path"]))
    trainer = inference_trainer(cli.config["trainer"], precision, model.needs_float64 or precision == "64-true")
    [values] = trainer.test(model, datamodule=stream, ckpt_path=cli.config["ckpt_path"], verbose=False)
    print(f"Device: {device_name(trainer.strategy.root_device)}", file=sys.stderr)
    print(format_metrics(model, {name.removeprefix("test/"): value for name, value in values.items()}))


def _weights_precision(checkpoint: dict[str, Any]) -> Any:
    """Mixed precision is for training alone, so `fit` measured such a run in full precision."""
    precision = checkpoint[KEY]["settings"]["trainer"]["precision"]
    return precision if precision.endswith("-true") else None


def predict(arguments: list[str]) -> None:
    cli = StreamCLI(
        "predict",
        "Write a checkpoint's predictions as CSV.",
        arguments,
        input={
            "type": str | None,
            "help": "An image, a folder of images, or an .npy or .npz file. By default the run's test set.",
        },
        task={"type": int | None, "help": "The task of the samples in --input, if there is a head per task."},
        output={"type": str | None, "help": "The CSV file to write. By default, standard output."},
    )
    config = cli.config
    model, checkpoint = _restored(cli, "predict")
    for name in ("input", "ckpt_path"):
        paths = [Path(config[each]).expanduser().resolve() for each in (name, "output") if config[each]]
        require(len(set(paths)) == len(paths), f"--output would overwrite --{name}")
    is_float64 = model.layout.dtype == str(torch.float64) or model.network.mean.dtype == torch.float64
    model.to(inference_trainer(config["trainer"], None, is_float64).strategy.root_device)
    if config["input"]:
        x, files, warnings = read_inputs(model, checkpoint, Path(config["input"]).expanduser())
        rows = predict_samples(model, x, config["task"])
        if files:
            rows = [{"file": file, **row} for file, row in zip(files, rows, strict=True)]
        for warning in warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    else:
        rows = predict_stream(model, checkpoint, cli.build("data"), config["task"])
    rows = [{key: spreadsheet_text(x) if isinstance(x, str) else x for key, x in row.items()} for row in rows]
    if config["output"]:
        write_text(Path(config["output"]).expanduser(), csv_text(rows))
    else:
        sys.stdout.write(csv_text(rows))


def export(arguments: list[str]) -> None:
    cli = StreamCLI(
        "export",
        "Write a checkpoint's model, with its preprocessing and readout, as one file.",
        arguments,
        task={"type": int | None, "help": "Whose classes to score, if there is a head per task."},
        output={"type": str, "default": "model.pt2", "help": "A file that ends in .pt2 or .onnx."},
    )
    found = training.export(_restored(cli, "export")[0], cli.config["output"], cli.config["task"])
    print(
        f"Saved {' and '.join(map(str, found['files']))}. It takes {found['dtype']} samples of shape (N, "
        f"{', '.join(map(str, found['shape']))}), and scores {len(found['classes'])} classes."
    )
    if found["test_transform"]:
        print(f"Apply the run's test_transform to a picture first: {json.dumps(found['test_transform'])}")


def _restored(cli: StreamCLI, command: str) -> tuple[Classifier, dict[str, Any]]:
    require(cli.config["ckpt_path"], f"cl-replay {command} needs --ckpt_path")
    model = cli.build("model")
    require(isinstance(model, Classifier), f"cl-replay {command} is for classifiers")
    checkpoint = read_checkpoint(cli.config["ckpt_path"])
    check_for_inference(checkpoint[KEY], {"model": describe(model)})
    return model.restore(checkpoint), checkpoint


def samples(arguments: list[str]) -> None:
    from cl_replay.data.sheet import draw_sheet

    cli = StreamCLI(
        "samples",
        "Draw each task's training samples, with their corruptions.",
        arguments,
        output={"type": str, "default": "samples.png", "help": "The picture to write."},
    )
    stream = cli.build("data")
    require(isinstance(stream, TaskStream), "cl-replay samples is for streams of images")
    draw_sheet(stream, Path(cli.config["output"]).expanduser())
    print(f"Saved {cli.config['output']}")
