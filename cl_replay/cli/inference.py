"""The commands that train nothing: `test`, `predict`, `export` and `samples`."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cl_replay.checkpoints.comparison import check_for_inference
from cl_replay.checkpoints.run_state import RunState
from cl_replay.checkpoints.stored_memory import count_trained
from cl_replay.cli.parser import StreamCLI
from cl_replay.cli.trainers import inference_trainer
from cl_replay.common.devices import device_name
from cl_replay.common.files import csv_text, printable, write_text
from cl_replay.data import TaskStream
from cl_replay.data.increment import require_matchable
from cl_replay.data.inputs import Inputs, read_inputs
from cl_replay.data.readers.reading import listed
from cl_replay.errors import require
from cl_replay.inference.export import export as write_export
from cl_replay.inference.prediction import (
    class_names,
    own_test_set,
    predict_samples,
    predict_stream,
    retired_names,
    scores_of,
    settle_task,
)
from cl_replay.inference.verdict import CLASS_COLUMNS, Verdict, check_max_loss
from cl_replay.reporting.tables import spreadsheet_text
from cl_replay.settings.description import describe
from cl_replay.training import Classifier
from cl_replay.training.results import format_metrics

FAILED = 3
"""The exit status of a model that has lost too much. Errors have 1 and 2."""


def test(arguments: list[str]) -> None:
    cli = StreamCLI(
        "test",
        "Measure a checkpoint on every task that it has learned, or on other labelled data beside an older one.",
        arguments,
        input={
            "type": str | None,
            "help": "A labelled table, folder, list or .npz file, in place of the run's test set.",
        },
        versus={"type": str | None, "help": "An older checkpoint, to compare with on the same rows."},
        max_loss={
            "type": float | dict[str, float] | None,
            "help": f"Exit with {FAILED} if any metric is more points worse than this, or such as '{{acc: 0.5}}'.",
        },
        task={"type": int | None, "help": "The task of the samples in --input, if there is a head per task."},
        output={"type": str | None, "help": "A CSV file for the rows that were right and are now wrong."},
    )
    require(cli.config["ckpt_path"], "cl-replay test needs --ckpt_path")
    for flag, needed in (("max_loss", "versus"), ("output", "versus")):
        require(cli.config[flag] is None or cli.config[needed], f"--{flag} needs --{needed}")
    if cli.config["input"] or cli.config["versus"]:
        return _test_on_rows(cli)
    require(cli.config["task"] is None, "--task needs --input or --versus")
    model, stream = cli.build("model"), cli.build("data")
    precision = _weights_precision(RunState.read(cli.config["ckpt_path"]))
    trainer = inference_trainer(cli.config["trainer"], precision, model.needs_float64 or precision == "64-true")
    [values] = trainer.test(model, datamodule=stream, ckpt_path=cli.config["ckpt_path"], verbose=False)
    print(f"Device: {device_name(trainer.strategy.root_device)}", file=sys.stderr)
    print(format_metrics(model, {name.removeprefix("test/"): value for name, value in values.items()}))


def _test_on_rows(cli: StreamCLI) -> None:
    config, models = cli.config, [_restored(cli, "test")]
    further, paths = models[0][0].further_metrics, {"new": config["ckpt_path"], "old": config["versus"]}
    _require_not_overwritten(config, "input", "ckpt_path", "versus")
    if config["max_loss"] is not None:
        check_max_loss(config["max_loss"], further)
    if config["versus"]:
        models.append(_restored(StreamCLI("test", "", [f"--ckpt_path={config['versus']}"]), "test"))
    if retired := retired_names(models[0][0]):
        _warn([f"Rows of the retired classes are left out: {listed(retired)}."])
    answers, read = [], list[Inputs]()
    for (model, checkpoint), (age, path) in zip(models, paths.items(), strict=False):
        who = f"the {age} model" if config["versus"] else "the model"
        task = settle_task(_placed(model, config), config["task"])
        if config["input"]:
            found = _read_input(cli, model, checkpoint, is_labelled=True)
        elif read:
            forms = [(own.layout.shape, own.layout.dtype, own.layout.encoding) for own, _ in models]
            require(
                forms[0] == forms[1], "the two models take samples in different forms: give the rows as --input"
            )
            found = replace(read[0], warnings=[])
        else:
            found = own_test_set(model, checkpoint, cli.build("data"), config["task"])
        found, names = found.without(retired) if retired else found, class_names(model, task)
        require_matchable(sorted(set(found.labels)), names)
        if unknown := [label for label in found.labels if label not in names]:
            found.warnings.append(
                f"{len(unknown):,} rows count as wrong, since it lacks {listed(dict.fromkeys(unknown))}."
            )
        if count := count_trained(Path(path).expanduser().parent, checkpoint.fingerprint, found.x):
            found.warnings.append(f"Rows that equal one of its training samples flatter it: {count:,}.")
        _warn(f"For {who}: {warning}" for warning in found.warnings)
        answers.append((names, scores_of(model, found.x, task)))
        read.append(found)
    verdict = Verdict(read[0].labels, answers, further)
    print(verdict.text())
    if config["output"]:
        _write_rows(
            verdict.broken_rows(read[0].names),
            config["output"],
            [*dict.fromkeys(["sample", *read[0].names]), *CLASS_COLUMNS],
        )
    if config["max_loss"] is not None:
        failures = verdict.failures(config["max_loss"])
        print(f"FAILED: {'; '.join(failures)}." if failures else "Passed: no loss is beyond --max_loss.")
        if failures:
            sys.exit(FAILED)


def _weights_precision(checkpoint: RunState) -> Any:
    """Mixed precision is for training alone, so `fit` measured such a run in full precision."""
    precision = checkpoint.settings["trainer"]["precision"]
    return precision if precision.endswith("-true") else None


def predict(arguments: list[str]) -> None:
    cli = StreamCLI(
        "predict",
        "Write a checkpoint's predictions as CSV.",
        arguments,
        input={
            "type": str | None,
            "help": "A table, an image, a folder of images, or an .npy or .npz file. By default the test set.",
        },
        task={"type": int | None, "help": "The task of the samples in --input, if there is a head per task."},
        output={"type": str | None, "help": "The CSV file to write. By default, standard output."},
    )
    config = cli.config
    model, checkpoint = _restored(cli, "predict")
    _require_not_overwritten(config, "input", "ckpt_path")
    _placed(model, config)
    if config["input"]:
        found = _read_input(cli, model, checkpoint, is_labelled=False)
        rows = predict_samples(model, found.x, config["task"])
        rows = [{key: own[number] for key, own in found.names.items()} | row for number, row in enumerate(rows)]
        _warn(found.warnings)
    else:
        rows = predict_stream(model, checkpoint, cli.build("data"), config["task"])
    _write_rows(rows, config["output"], list(rows[0]))


def _read_input(cli: StreamCLI, model: Classifier, checkpoint: RunState, is_labelled: bool) -> Inputs:
    """A model reads its own input columns. The command says how the file is written, and which are its labels."""
    given, own = cli.config["data.init_args"], checkpoint.arguments("data")
    is_commands = given.get("text") and own.get("text")
    names = [
        "separator",
        "decimal",
        "label",
        "id",
        *["text"] * bool(is_commands),
        *["image"] * (not model.layout.encoding),
    ]
    settings = own | {name: given.get(name) for name in names}
    return read_inputs(model.layout, settings, Path(cli.config["input"]).expanduser(), is_labelled)


def _placed(model: Classifier, config: Any) -> Classifier:
    is_float64 = model.layout.dtype == str(torch.float64) or model.network.mean.dtype == torch.float64
    return model.to(inference_trainer(config["trainer"], None, is_float64).strategy.root_device)


def _require_not_overwritten(config: Any, *flags: str) -> None:
    for name in flags:
        paths = [Path(config[each]).expanduser().resolve() for each in (name, "output") if config[each]]
        require(len(set(paths)) == len(paths), f"--output would overwrite --{name}")


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def _write_rows(rows: list[dict[str, Any]], path: str | None, columns: list[str]) -> None:
    def as_text(value: Any) -> Any:
        return spreadsheet_text(value) if isinstance(value, str) else value

    text = csv_text(
        [{as_text(key): as_text(x) for key, x in row.items()} for row in rows], list(map(as_text, columns))
    )
    if path:
        write_text(Path(path).expanduser(), text)
    else:
        sys.stdout.write(text)


def export(arguments: list[str]) -> None:
    cli = StreamCLI(
        "export",
        "Write a checkpoint's model, with its preprocessing and readout, as one file.",
        arguments,
        task={"type": int | None, "help": "Whose classes to score, if there is a head per task."},
        output={"type": str, "default": "model.pt2", "help": "A file that ends in .pt2 or .onnx."},
    )
    found = write_export(_restored(cli, "export")[0], cli.config["output"], cli.config["task"])
    print(
        f"Saved {' and '.join(map(str, found['files']))}. It takes {found['dtype']} samples of shape (N, "
        f"{', '.join(map(str, found['shape']))}), and scores {len(found['classes'])} classes."
    )
    if found["encoding"]:
        print("Make samples of rows by the file's `encoding`, as the manual's page on tables shows.")
    if found["test_transform"]:
        print(f"Apply the run's test_transform to a picture first: {json.dumps(found['test_transform'])}")


def _restored(cli: StreamCLI, command: str) -> tuple[Classifier, RunState]:
    require(cli.config["ckpt_path"], f"cl-replay {command} needs --ckpt_path")
    model = cli.build("model")
    require(isinstance(model, Classifier), f"cl-replay {command} is for classifiers")
    checkpoint = RunState.read(cli.config["ckpt_path"])
    check_for_inference(checkpoint, {"model": describe(model)})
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
