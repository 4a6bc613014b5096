"""The commands that train nothing: `test`, `predict` and `samples`."""

import csv
import io
import sys
from pathlib import Path

from lightning.pytorch import Trainer

from cl_replay.cli.parser import StreamCLI
from cl_replay.data import TaskStream
from cl_replay.errors import require
from cl_replay.files import write_text
from cl_replay.training import Classifier
from cl_replay.training.checkpoints import read_checkpoint
from cl_replay.training.classification.prediction import predict_file, predict_stream
from cl_replay.training.results import format_metrics


def test(arguments: list[str]) -> None:
    cli = StreamCLI("test", "Measure a checkpoint on every task that it has learned.", arguments)
    require(cli.config["ckpt_path"], "cl-replay test needs --ckpt_path")
    model, stream = cli.build("model"), cli.build("data")
    options = cli.config["trainer"]
    trainer = Trainer(
        accelerator=options["accelerator"],
        devices=1,
        logger=False,
        enable_progress_bar=False,
        precision="64-true" if str(options["precision"]).startswith("64") else None,
    )
    [values] = trainer.test(model, datamodule=stream, ckpt_path=cli.config["ckpt_path"], verbose=False)
    print(format_metrics(model, {name.removeprefix("test/"): value for name, value in values.items()}))


def predict(arguments: list[str]) -> None:
    cli = StreamCLI(
        "predict",
        "Write a checkpoint's predictions as CSV.",
        arguments,
        input={
            "type": str | None,
            "help": "An .npy file, or an .npz file with x. By default the run's test set.",
        },
        task={"type": int | None, "help": "The task of the samples in --input, if there is a head per task."},
        output={"type": str | None, "help": "The CSV file to write. By default, standard output."},
    )
    config = cli.config
    require(config["ckpt_path"], "cl-replay predict needs --ckpt_path")
    model = cli.build("model")
    require(isinstance(model, Classifier), "cl-replay predict is for classifiers")
    checkpoint = read_checkpoint(config["ckpt_path"])
    model.restore(checkpoint)
    if config["input"]:
        rows = predict_file(model, checkpoint, Path(config["input"]).expanduser(), config["task"])
    else:
        rows = predict_stream(model, checkpoint, cli.build("data"), config["task"])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    if config["output"]:
        write_text(Path(config["output"]).expanduser(), text.getvalue())
    else:
        sys.stdout.write(text.getvalue())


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
