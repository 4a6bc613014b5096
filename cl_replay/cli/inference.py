"""The commands that train nothing: `test`, `predict`, `export` and `samples`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from more_itertools import all_unique
from torch import Tensor

from cl_replay.checkpoints.comparison import check_for_inference
from cl_replay.checkpoints.run_state import RunState
from cl_replay.checkpoints.stored_memory import is_trained
from cl_replay.cli.parser import StreamCLI
from cl_replay.cli.trainers import inference_trainer
from cl_replay.common.devices import device_name
from cl_replay.common.files import printable, write_json, write_text
from cl_replay.data import TaskStream
from cl_replay.data.inputs import Inputs, read_inputs
from cl_replay.data.layout import Layout
from cl_replay.data.outputs import require_matchable
from cl_replay.errors import listed, require
from cl_replay.inference.export import export as write_export
from cl_replay.inference.prediction import (
    Table,
    class_names,
    predictions,
    read_test_set,
    repeated_rows,
    retired_names,
    scores_of,
    settle_task,
)
from cl_replay.inference.verdict import Verdict, check_max_loss
from cl_replay.reporting.tables import spreadsheet
from cl_replay.settings.description import describe
from cl_replay.training import Classifier
from cl_replay.training.results import format_metrics

FAILED = 3
"""The exit status of a model that has lost too much. Errors have 1 and 2."""


class Run(NamedTuple):
    model: Classifier
    saved: RunState


def _flag(text: str, kind: Any = str, default: Any = None) -> dict[str, Any]:
    return {"type": kind | None if default is None else kind, "default": default, "help": text}


TASK = _flag("The task whose head to use, if each task has its own.", int)


def test(arguments: list[str]) -> None:
    cli = StreamCLI(
        "test",
        "Measure a checkpoint on every task that it has learned, or on other labelled data beside an older one.",
        arguments,
        input=_flag("A labelled table, folder, list or .npz file, in place of the run's test set."),
        versus=_flag("An older checkpoint, to compare with on the same rows."),
        max_loss=_flag(
            f"Exit with {FAILED} if a metric has lost more points than this. For one metric, write '{{acc: 0.5}}'.",
            float | dict[str, float],
        ),
        task=TASK,
        output=_flag("A CSV file for the rows that were right and are now wrong."),
        json=_flag("A file for the figures and the verdict, as JSON."),
    )
    config = cli.config
    for flag in ("max_loss", "output"):
        require(config[flag] is None or config.versus, f"--{flag} needs --versus")
    if config.input or config.versus:
        return _test_on_rows(cli)
    require(config.task is None and not config.json, "--task and --json need --input or --versus")
    precision = _checkpoint(cli).settings["trainer"]["precision"]
    model, stream = cli.build("model"), cli.stream
    trainer = inference_trainer(config.trainer, model.needs_float64 or precision == "64-true", precision)
    [values] = trainer.test(model, datamodule=stream, ckpt_path=config.ckpt_path, verbose=False)
    has_rows = not isinstance(stream, TaskStream) or any(len(test.y) for test in stream.test)
    require(has_rows, "this run has no test rows: give labelled rows as --input")
    print(f"Device: {device_name(trainer.strategy.root_device)}", file=sys.stderr)
    print(*format_metrics(model, values), sep="\n")


def _test_on_rows(cli: StreamCLI) -> None:
    config, runs = cli.config, [_restored(cli)]
    metrics = runs[0].model.further_metrics
    if config.json:
        Path(config.json).expanduser().unlink(missing_ok=True)  # After an error, no earlier verdict may be read.
    if config.max_loss is not None:
        check_max_loss(config.max_loss, metrics)
    if config.versus:
        runs.append(_restored(StreamCLI("test", "", [f"--ckpt_path={config.versus}"])))
    inputs = _same_rows(cli, runs)
    rows = _fair_rows(runs, inputs)
    table = _select(inputs[0].shown | {"label": inputs[0].labels}, rows)
    labels = table["label"]
    answers = [_answers(run.model, found, rows, config) for run, found in zip(runs, inputs, strict=True)]
    verdict = Verdict(labels, answers, metrics)
    if unknown := [label for label in labels if label not in verdict.new.classes]:
        _warn(f"{len(unknown):,} rows count as wrong, since the model lacks {listed(dict.fromkeys(unknown))}.")
    print(*verdict.lines(), sep="\n")
    if config.output:
        table |= {"old prediction": verdict.old.guesses, "new prediction": verdict.new.guesses}
        _write_table(_select(table, verdict.broken), config.output)
    passed, failures = None, []
    if config.max_loss is not None:
        failures = _failures(cli, verdict, runs[0].model, runs[1].model)
        passed = not failures
        print("Passed: no loss is beyond --max_loss." if passed else printable(f"FAILED: {'; '.join(failures)}."))
    if config.json:
        write_json(
            Path(config.json).expanduser(), {"passed": passed, "failures": failures} | verdict.as_plain_data()
        )
    if failures:
        sys.exit(FAILED)


def _answers(model: Classifier, found: Inputs, rows: list[int], config: Any) -> tuple[list[str], Tensor]:
    """The model's classes, and its scores for those on these rows."""
    _move_to_device(model, config)
    task = settle_task(model, config.task)
    require_matchable(set(found.labels), set(classes := class_names(model, task)))
    return classes, scores_of(model, found.x, task)[rows]


def _failures(cli: StreamCLI, verdict: Verdict, new: Classifier, old: Classifier) -> list[str]:
    tested = {each["name"]: each["test_samples"] for each in old.history.per_class}
    known = set(verdict.old.classes).difference(retired_names(new))
    failures = list(verdict.failures(cli.config.max_loss, {name: tested.get(name) or 1 for name in known}))
    if not cli.config.input and (gone := getattr(cli.stream, "unmeasured", None)):
        failures.append(f"the test rows of task {listed(gone)} are gone: put them back, or give rows as --input")
    return failures


def _same_rows(cli: StreamCLI, runs: list[Run]) -> list[Inputs]:
    """The rows to measure on, as each model takes them. The first model is the new one."""
    if cli.config.input:
        inputs = [_read_input(cli, run, is_labelled=True) for run in runs]
    else:
        new, old = runs
        found = read_test_set(*new, cli.stream, cli.config.task)
        inputs = [found, replace(found, x=_as_taken_by(old.model.layout, found.x, new.model.layout))]
    _warn(*dict.fromkeys(warning for found in inputs for warning in found.warnings))
    return inputs


def _fair_rows(runs: list[Run], inputs: list[Inputs]) -> list[int]:
    """Without the retired classes, repeated rows, and the rows that only the new model was trained on."""
    if retired := retired_names(runs[0].model):
        _warn(f"Rows of the retired classes are left out: {listed(retired)}.")
    by_model = [is_trained(run.saved, found.x).numpy() for run, found in zip(runs, inputs, strict=True)]
    by_new, by_old = by_model[0], by_model[-1]
    flatters = by_new & ~by_old
    if count := flatters.sum():
        _warn(f"{count:,} rows are left out, since only the new model was trained on them.")
    is_left_out = np.isin(inputs[0].labels, retired) | flatters
    if "task" in inputs[0].shown:
        is_left_out |= repeated_rows(inputs[0], runs[0].model.layout.encoding)
    rows = np.flatnonzero(~is_left_out).tolist()
    require(rows, "no row is left to measure on: give rows that the new model has not seen as --input")
    if count := by_new[rows].sum():
        _warn(f"{count:,} rows equal a training sample, which makes the figures too high.")
    return rows


def _as_taken_by(old: Layout, x: Any, new: Layout) -> Any:
    """The new model's samples for the old one. A table's inputs may have grown since."""
    inputs = (old.encoding or {}).get("inputs")
    if inputs and (new.encoding or {}).get("inputs", [])[: len(inputs)] == inputs:
        return x[:, : len(inputs)]
    require(
        (old.shape, old.dtype, old.encoding) == (new.shape, new.dtype, new.encoding),
        "the two models take samples in different forms: give the rows as --input",
    )
    return x


def predict(arguments: list[str]) -> None:
    cli = StreamCLI(
        "predict",
        "Write a checkpoint's predictions as CSV.",
        arguments,
        input=_flag("A table, an image, a folder of images, or an .npy or .npz file. By default the test set."),
        task=TASK,
        output=_flag("The CSV file to write. By default, standard output."),
    )
    config = cli.config
    model, saved = run = _restored(cli)
    _move_to_device(model, config)
    if config.input:
        found = _read_input(cli, run, is_labelled=False)
        table = found.shown | predictions(model, {settle_task(model, config.task): found.x})
    else:
        found = read_test_set(model, saved, cli.stream, config.task)
        samples_by_task = {task: cli.stream.test[task].x for task in found.shown["task"]}
        table = found.shown | predictions(model, samples_by_task) | {"label": found.labels}
    _warn(*found.warnings)
    _write_table(table, config.output)


def export(arguments: list[str]) -> None:
    cli = StreamCLI(
        "export",
        "Write a checkpoint's model, with its preprocessing and readout, as one file.",
        arguments,
        task=TASK,
        output=_flag("A file that ends in .pt2 or .onnx.", default="model.pt2"),
    )
    model = _restored(cli).model
    found = write_export(model, cli.config.output, cli.config.task)
    shape = "length" if model.layout.is_text else listed(found["shape"])
    print(
        f"Saved {' and '.join(map(str, found['files']))}. The model takes "
        f"{found['dtype']} samples of shape (N, {shape}), and scores {len(found['classes'])} classes."
    )
    if found["encoding"]:
        print(f"`encode` in {found['files'][0].name} makes those samples of raw rows or texts.")
    if found["test_transform"]:
        print(f"Apply the run's test_transform to a picture first: {json.dumps(found['test_transform'])}")


def samples(arguments: list[str]) -> None:
    from cl_replay.data.sheet import draw_sheet

    cli = StreamCLI(
        "samples",
        "Draw each task's training samples, with their corruptions.",
        arguments,
        output=_flag("The picture to write.", default="samples.png"),
    )
    stream = cli.build("data")
    require(isinstance(stream, TaskStream), "cl-replay samples is for streams of images")
    draw_sheet(stream, Path(cli.config.output).expanduser())
    print(f"Saved {cli.config.output}")


def _checkpoint(cli: StreamCLI) -> RunState:
    config = cli.config
    require(config.ckpt_path, f"{cli.parser.prog} needs --ckpt_path")
    for flag in ("input", "ckpt_path", "versus"):
        paths = [Path(path).expanduser().resolve() for path in map(config.get, [flag, "output", "json"]) if path]
        require(all_unique(paths), f"--output or --json would overwrite --{flag}, or each other")
    return RunState.read(config.ckpt_path)


def _restored(cli: StreamCLI) -> Run:
    saved, model = _checkpoint(cli), cli.build("model")
    require(isinstance(model, Classifier), f"{cli.parser.prog} is for classifiers")
    check_for_inference(saved, {"model": describe(model)})
    return Run(model.restore(saved), saved)


def _move_to_device(model: Classifier, config: Any) -> None:
    is_float64 = "torch.float64" in (model.layout.dtype, str(model.network.mean.dtype))
    model.to(inference_trainer(config.trainer, is_float64).strategy.root_device)


def _read_input(cli: StreamCLI, run: Run, is_labelled: bool) -> Inputs:
    """A model reads its own input columns. The command says how the file is written, and which are its labels."""
    given, settings, layout = cli.config["data.init_args"], run.saved.arguments("data"), run.model.layout
    names = ["separator", "decimal", "label", "id"]
    if layout.is_text and given.get("text"):
        names.append("text")
    if not layout.encoding:
        names.append("image")
    settings = settings | {name: given.get(name) for name in names}
    return read_inputs(layout, settings, Path(cli.config.input).expanduser(), is_labelled)


def _warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def _select(table: Table, rows: Sequence[int]) -> Table:
    return {heading: [values[row] for row in rows] for heading, values in table.items()}


def _write_table(table: Table, path: str | None) -> None:
    text = spreadsheet([table, *zip(*table.values(), strict=True)])
    if path:
        write_text(Path(path).expanduser(), text)
    else:
        print(text, end="")
