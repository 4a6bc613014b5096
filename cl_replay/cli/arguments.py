"""Reads a command's flags and configs, and words the parser's errors."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cl_replay import migrations
from cl_replay.checkpoints.run_state import RunState
from cl_replay.cli.merging import Arguments, Setting
from cl_replay.common.files import read_yaml
from cl_replay.common.presets import find_config
from cl_replay.errors import require
from cl_replay.extension.stream import inherited_settings, read_finished

CONFIG_FORMAT = 2
NOISE = "Does not validate|Subtypes:|Errors:|Given value|Problem with|Expected a <class 'NoneType'>|Expected a path"


def configs_first(arguments: list[str]) -> list[str]:
    """The same arguments with every config in front, so that flags beat them."""
    return sorted(joined(arguments), key=lambda word: not word.startswith("--config="))


def joined(arguments: list[str]) -> list[str]:
    """Each flag with its value as the one word `--name=value`."""
    words: list[str] = []
    for argument in arguments:
        argument = re.sub("^-c(=|$)", r"--config\1", argument)
        if words and re.fullmatch("--[^=]+", words[-1]) and not re.match("--|-h$", argument):
            words[-1] += f"={argument}"
        else:
            words.append(argument)
    return words


def merge(words: list[str], owner: type, trains: bool) -> Arguments:
    """What these joined flags and their configs give to the arguments of `owner`. A later one beats an earlier."""
    settings = {"model": {"class_path": "Classifier"}, "data": {"class_path": "TaskStream"}, "trainer": {}}
    root = Setting("", owner)
    for config in _configs(list(map(read_flag, words)), trains):
        if "format" in config:
            root.follows_saved, config = True, _in_todays_format(config)
        settings = root.assign(settings, "", config)
    return settings


def _in_todays_format(config: Arguments) -> Arguments:
    """Every config that states its format passes through here, whether a file or a checkpoint held it."""
    found = config["format"]
    require(found in range(CONFIG_FORMAT + 1), f"this config has format {found}: is it from a later cl_replay?")
    return migrations.config(config)


def read_flag(word: str) -> tuple[str, Any]:
    """The name and the value in a joined flag. One with no value is a switch."""
    name, equals, value = word.removeprefix("--").partition("=")
    require(
        not re.match("optimizer|lr_scheduler", name),
        f"--{name} would act on the whole stream: set model.learning.optimizer, lr or scheduler",
    )
    with suppress(ValueError, SyntaxError):
        if "WANDB_SWEEP_ID" in os.environ and "None" in value:  # `wandb agent` writes values as Python does.
            return name, ast.literal_eval(value)
    return name, value if equals else True


def _configs(flags: list[tuple[str, Any]], trains: bool) -> Iterator[Arguments]:
    """The config that the command starts from, and then one for each flag."""
    given = {name.replace(".init_args", ""): value for name, value in flags}
    if "extend" in given:
        require("ckpt_path" not in given, "to resume an extension, give its --ckpt_path without --extend")
        yield _extension_config(str(given["extend"]))
    elif "ckpt_path" in given and "config" not in given:
        yield _saved(RunState.read(str(given["ckpt_path"])).config_text())
        if not trains:
            yield {"trainer.accelerator": "auto", "trainer.devices": 1}  # The run may be from another machine.
    elif not given.keys() & {"config", "data", "data.source", "data.benchmark"}:
        yield _read_config("demo")
    for name, value in flags:
        yield _read_config(str(value)) if name == "config" else {name: value}


def _extension_config(run: str) -> Arguments:
    folder, parent = read_finished(run)
    config = _saved(parent.config_text(with_data=False))
    config["trainer"] |= {"max_steps": -1, "max_time": None}
    arguments = {"run": str(folder), **inherited_settings(parent)}
    return config | {"data": {"class_path": "cl_replay.training.ExtendedStream", "init_args": arguments}}


def _saved(text: str) -> Arguments:
    """A config that is made from the settings of a run from Python states no format."""
    return {"format": CONFIG_FORMAT} | yaml.safe_load(text)


def _read_config(name: str) -> Arguments:
    config = read_yaml(path := find_config(name))
    require(isinstance(config, dict), f"{path} must hold `key: value` pairs")
    match config.get("data"):
        case {"init_args": {"source": str(source)} as data} | ({"source": str(source)} as data):
            beside = path.parent / source
            if Path(source).suffix and not Path(source).exists() and beside.exists():
                data["source"] = str(beside)
    return config


def plain_message(message: str) -> str:
    """The field and the cause, from jsonargparse's account of every type that it tried."""
    field = ".".join(re.findall(r'Parser key "(.*?)"', message))
    lines = (re.sub(r'Parser key ".*?":', "", line).strip(" -") for line in message.splitlines())
    complaints = dict.fromkeys(line for line in lines if line and not re.match(NOISE, line))
    # A setting of several types also complains that the value is not of the others.
    cause = " ".join([line for line in complaints if not re.search("dot import|class 'list'", line)] or complaints)
    for theirs, ours in {
        r"Expected a <class '(.*?)'>": r"expected \1",
        r"Expected a typing.Literal": "choose from ",
        r"(Option '[^']*' is not accepted)(?! by)": r"\1 by this class; --print_config lists its settings",
        r"Expected a dot import path string: (\S*).*": r"'\1' is neither a built-in class nor a class path",
    }.items():
        cause = re.sub(theirs, ours, cause)
    nested = re.match(r"[a-z_.]+: ", cause)  # An inner parser has named its part of the field already.
    return f"{field}{'.' if nested else ': '}{cause}" if field else cause
