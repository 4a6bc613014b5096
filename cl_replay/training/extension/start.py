"""The two ways to start an extension: from Python, and as a config for the command line."""

import os
from typing import Any

import yaml

from cl_replay.settings import rebuild
from cl_replay.training.classifier import Classifier
from cl_replay.training.extension.stream import ExtendedStream, inherited_settings, read_finished


def extend(
    run: str | os.PathLike, source: Any = None, model: dict[str, Any] | None = None, **data: Any
) -> tuple[Classifier, ExtendedStream]:
    """The module and the stream for `Trainer.fit`, with the finished run's settings.

    `data` are settings of `TaskStream` for the new source, and `model` replaces arguments of the module.
    """
    folder, parent = read_finished(run)
    saved, given = parent.settings["model"], model or {}
    inherited = {name: value for name, value in saved["init_args"].items() if name not in given}
    module = rebuild({"class_path": saved["class_path"], "init_args": inherited | given}, "model")
    return module, ExtendedStream(str(folder), source, **{**inherited_settings(parent), **data})


def extension_config(run: str) -> str:
    folder, parent = read_finished(run)
    config = yaml.safe_load(parent.config_text(with_data=False))
    config["trainer"] |= {"max_steps": -1, "max_time": None}
    arguments = {"run": str(folder), **inherited_settings(parent)}
    config["data"] = {"class_path": "cl_replay.training.ExtendedStream", "init_args": arguments}
    return yaml.safe_dump(config, sort_keys=False)
