"""Settling what people type into what LightningCLI parses."""

import ast
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

import cl_replay
from cl_replay import linear, migrations, models, replay
from cl_replay.data.transforms import SETTINGS as TRANSFORM_SETTINGS
from cl_replay.errors import require
from cl_replay.files import read_yaml
from cl_replay.presets import find_config
from cl_replay.setting_table import CLASS, WORD, names

CLASS_SETTINGS = (*names(CLASS), "class_path")
IS_EMPTY = "is empty or null, which it cannot be: give it a value, or leave it out"
NOISE = "Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path"


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower().replace("+", "plus"))


CLASSES = {_letters(name): name for package in (cl_replay, linear, models, replay) for name in package.__all__}

# jsonargparse hands a nested flag's value on as str(value), so null comes back as the text None.
PARSER_MODE = "cl_replay"
set_loader(PARSER_MODE, lambda text: get_loader("yaml")(_with_nulls(text)), exceptions=(yaml.YAMLError,))


def spell_flags(arguments: list[str]) -> list[str]:
    """The same flags, with `hybrid` as `Hybrid`, `der++` as `DERPlusPlus` and so on."""
    spelt = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and equals:
            spelt.append(f"{flag}={_spell(flag, _from_python(flag, value))}")
        else:
            spelt.append(_spell(before, argument) if before.startswith("--") and "=" not in before else argument)
    return spelt


def configs_first(arguments: list[str]) -> list[str]:
    """The same arguments with every config in front, so that flags beat them."""
    joined = _joined_configs(arguments)
    return sorted(joined, key=lambda argument: not argument.startswith("--config="))


def settle(arguments: list[str], in_order: bool, trains: bool = True) -> list[str]:
    """The arguments with their configs read and the default one filled in. Unless `in_order`, configs lead."""
    settled, printing, has_config, inherited = [], [], False, []
    for argument in spell_flags(_joined_configs(arguments) if in_order else configs_first(arguments)):
        flag, _, value = argument.partition("=")
        require(
            flag.split(".")[0] not in ("--optimizer", "--lr_scheduler"),
            f"{flag} would act on the whole stream: set model.learning.optimizer, lr or scheduler",
        )
        if flag == "--config":
            has_config = True
            settled.append(f"--config={_config_text(find_config(value))}")
        elif flag == "--extend":
            from cl_replay.training.extension.start import extension_config

            has_config, inherited = True, [f"--config={extension_config(value)}"]
        elif flag == "--print_config":
            printing.append(argument)
        else:
            settled.append(argument)
    defaults = [] if has_config else [f"--config={config}" for config in _default_config(settled)]
    if defaults and not trains:
        defaults += ["--trainer.accelerator=auto", "--trainer.devices=1"]  # The run may be from another machine.
    resumes = any(argument.partition("=")[0] == "--ckpt_path" for argument in settled)
    require(not (inherited and resumes), "to resume an extension, give its --ckpt_path without --extend")
    return [*inherited, *defaults, *settled, *printing]


def _joined_configs(arguments: list[str]) -> list[str]:
    """Each config as the one word `--config=NAME`, and likewise `--extend=RUN`."""
    joined, remaining = [], iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag in ("-c", "--config"):
            name = value if equals else next(remaining, None)
            require(name, "--config needs a file or a preset's name")
            argument = f"--config={name}"
        elif flag == "--extend" and not equals:
            argument = f"--extend={next(remaining, '')}"
        joined.append(argument)
    return joined


def _from_python(flag: str, value: str) -> str:
    """`wandb agent` writes values as Python does, so null arrives as None."""
    is_a_choice = flag.endswith(".standardize") and "WANDB_SWEEP_ID" not in os.environ
    return value if is_a_choice else _with_nulls(value)


def _with_nulls(value: str) -> str:
    """A Python literal that holds None, as JSON. Any other text stays as it is."""
    if "None" not in value:
        return value
    try:
        return json.dumps(ast.literal_eval(value))
    except (ValueError, SyntaxError, TypeError):
        return value


def _spell(key: str, value: Any) -> Any:
    require(value is not None or key not in ("class_path", "init_args"), f"{key} {IS_EMPTY}")
    if isinstance(value, dict):
        is_users_own = key.endswith("args") and key != "init_args"  # Free-form arguments stay as they are.
        return value if is_users_own else {k: _spell(str(k), v) for k, v in value.items()}
    setting = key.strip("-+").rpartition(".")[2]
    if key.startswith("--data.") and setting in TRANSFORM_SETTINGS and value.lstrip().startswith("{"):
        return f"[{value}]"  # The parser would read a lone transform by its own rules for classes.
    if isinstance(value, list) and setting in CLASS_SETTINGS:
        return [_spell(key, item) for item in value]
    if not isinstance(value, str):
        return value
    if setting in CLASS_SETTINGS and re.fullmatch(r"\[[^{}]*\]|[\w.+ -]+(,[\w.+ -]+)+", value):
        return f"[{', '.join(_spell(key, name.strip()) for name in value.strip('[]').split(','))}]"
    if setting in names(WORD):
        return value.lower()
    return CLASSES.get(_letters(value), value) if setting in CLASS_SETTINGS else value


def _config_text(path: Path) -> str:
    config = read_yaml(path)
    require(isinstance(config, dict), f"{path} must hold `key: value` pairs")
    config = migrations.config(config)
    for part in ("model", "data", "trainer"):
        require(config.get(part, {}) is not None, f"{path}: {part} {IS_EMPTY}")
    data = config.get("data")
    data = data.get("init_args", data) if isinstance(data, dict) else None
    if isinstance(data, dict) and isinstance(source := data.get("source"), str):
        beside = path.parent / source
        if Path(source).suffix and not Path(source).exists() and beside.exists():
            data["source"] = str(beside)
    for name in TRANSFORM_SETTINGS:
        if isinstance(data, dict) and isinstance(data.get(name), dict):
            data[name] = [data[name]]
    return yaml.safe_dump(_spell("", config), sort_keys=False)


def _default_config(flags: list[str]) -> list[str]:
    from cl_replay.training import checkpoints

    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--") else [flag])]
    if "--ckpt_path" in words[:-1]:
        path = words[words.index("--ckpt_path") + 1]
        return [checkpoints.RunState.read(path).config_text()]
    given = {word.replace(".init_args", "") for word in words}
    return [] if given & {"--data", "--data.source", "--data.benchmark"} else [_config_text(find_config("demo"))]


def plain_message(message: str) -> str:
    """The field and the cause, from jsonargparse's account of every type that it tried."""
    field = ".".join(key for key in re.findall(r'Parser key "(.*?)"', message) if key != "config")
    lines = (re.sub(r'Parser key ".*?":', "", line).strip(" -") for line in message.splitlines())
    cause = " ".join(dict.fromkeys(line for line in lines if line and not re.match(NOISE, line)))
    cause = re.sub(r"Expected a <class '(.*?)'>", r"expected \1", cause)
    cause = cause.replace("Expected a typing.Literal", "choose from ")
    if "mport path" in cause:  # A setting that takes one class or a list has complained of both.
        cause = cause.replace(" expected list", "")
    advice = r"\1 by this class; --print_config lists its settings"
    cause = re.sub(r"(Option '[^']*' is not accepted)(?! by this class)", advice, cause)
    unknown = r"'\1' is neither a built-in class nor a class path"
    cause = re.sub(r"Expected a dot import path string: (.*)", unknown, cause)
    nested = re.match(r"[a-z_.]+: ", cause)  # An inner parser has named its part of the field already.
    return f"{field}{'.' if nested else ': '}{cause}" if field else cause
