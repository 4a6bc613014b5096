"""`cl-replay fit`."""

import os
import re
import shlex
import sys
from contextlib import nullcontext
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from more_itertools import always_iterable

from cl_replay.cli.parser import StreamCLI
from cl_replay.cli.trainers import build_trainer
from cl_replay.errors import require
from cl_replay.reporting.wandb_log import WandbLog
from cl_replay.training import Classifier, RunFolder, StreamProgress
from cl_replay.training.callbacks.csv_log import CsvLog
from cl_replay.training.callbacks.run_folder import LAST
from cl_replay.training.results import format_results
from cl_replay.training.trainer.setup import check_trainer

VALIDATION_FLAG = re.compile(r"--data\.(init_args\.)?validation(=.*)?")


class NoProfiler(PassThroughProfiler):
    """Lightning's default builds a generator for each of some thirty hooks in a step."""

    def profile(self, action_name: str) -> Any:
        return nullcontext()


def fit(arguments: list[str]) -> None:
    cli = StreamCLI("fit", "Train on a stream of tasks, or resume a run.", arguments)
    model, stream, options = cli.build("model"), cli.stream, cli.build("trainer")
    config, text = cli.config, cli.config_text()
    if "WANDB_SWEEP_ID" in os.environ and config.get("data.init_args.validation") == 0 and not config.ckpt_path:
        require(
            any(map(VALIDATION_FLAG.fullmatch, arguments)),
            "a W&B sweep would choose by the test set: add --data.validation=0.1 to its command. "
            "If it chooses nothing, add --data.validation=0",
        )
    model.accept_changed_code = config.accept_changed_code
    if config.compile:
        require(isinstance(model, Classifier), f"--compile is for a Classifier, not a {type(model).__name__}")
        model.compiles = True
    folder = RunFolder(
        config.run_dir,
        config.keep_task_checkpoints,
        save_checkpoints=options.enable_checkpointing is not False,
        config=text,
        keep_samples=config.keep_samples,
        checkpoint_seconds=config.checkpoint_seconds,
    )
    wandb = None
    if config.wandb and not options.fast_dev_run:
        wandb = WandbLog(folder, yaml.safe_load(text), config.wandb_args, bool(config.wandb_artifact))
    trainer = _trainer(options, folder, wandb, model.needs_float64)
    check_trainer(trainer)
    try:
        trainer.fit(model, datamodule=stream, ckpt_path=config.ckpt_path)
    except SystemExit as stop:
        # Lightning exits with 0 on SIGTERM, which schedulers take for success, and with 1 on Ctrl-C.
        _say_how_to_resume(trainer, folder)
        sys.exit(143 if isinstance(stop, SIGTERMException) else 130)
    if trainer.is_global_zero:
        print("", *format_results(model), sep="\n")
        if folder.is_open:
            print(f"Saved in {folder.path}")
    if not model.finished:
        _say_how_to_resume(trainer, folder)


def _trainer(options: Namespace, folder: RunFolder, wandb: WandbLog | None, needs_float64: bool) -> Trainer:
    callbacks, logger = [*always_iterable(options.callbacks), folder], options.logger
    if options.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(StreamProgress())
    loggers: list[Any] = [] if logger is False else [CsvLog(folder)]
    if not isinstance(logger, bool):
        loggers += always_iterable(logger)
    if wandb:
        loggers.append(wandb)
        callbacks.append(wandb)
    chosen = {
        "callbacks": callbacks,
        "logger": loggers or False,
        "profiler": options.profiler or NoProfiler(),
        "enable_checkpointing": True,
    }
    if options.benchmark is None and not options.deterministic:
        chosen["benchmark"] = True  # cuDNN's autotuner; a stream has few batch shapes.
    return build_trainer(vars(options) | chosen, needs_float64)


def _say_how_to_resume(trainer: Trainer, folder: RunFolder) -> None:
    if trainer.is_global_zero and folder.is_open and folder.file(LAST).exists():
        more = " --trainer.max_steps -1" if trainer.max_steps != -1 else ""
        path = shlex.quote(str(folder.file(LAST)))
        print(f"Stopped. To carry on: cl-replay fit --ckpt_path {path}{more}", file=sys.stderr)
