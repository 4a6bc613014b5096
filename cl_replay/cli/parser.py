"""LightningCLI, with presets, and with flags that beat configs in any order."""

import inspect
import logging
import sys
import warnings
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

from jsonargparse import ActionYesNo, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from cl_replay.cli.arguments import IS_EMPTY, PARSER_MODE, plain_message, settle
from cl_replay.data import transforms
from cl_replay.data.sources import known_name
from cl_replay.data.stream import Stream
from cl_replay.errors import UsageError, require
from cl_replay.presets import preset_names
from cl_replay.setting_table import UNSAVED, names
from cl_replay.settings import import_object
from cl_replay.training.continual import ContinualModule

CONFIG_FORMAT = 2
# As flags, not parser defaults: those would hand the classifier's default recipes on to any other class.
DEFAULT_CLASSES = ("--model=cl_replay.training.Classifier", "--data=cl_replay.data.TaskStream")
TRAINER_DEFAULTS = {"devices": 1, "max_epochs": -1, "default_root_dir": "runs", "enable_model_summary": False}


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(plain_message(message)) from ex


def _require_values(settings: Any, field: str, owner: Any = None) -> None:
    """jsonargparse lets null through for a setting of any type. `owner` is the class that takes these settings."""
    for each in settings if isinstance(settings, list) else ():
        _require_values(each, field)
    if isinstance(settings, Namespace) and "class_path" in settings:
        _require_values(settings.get("init_args"), field, import_object(field, settings["class_path"]))
    elif isinstance(settings, Namespace):
        parameters = inspect.signature(owner).parameters if owner else {}
        for name, value in vars(settings).items():
            kind = parameters[name].annotation if name in parameters else Any
            is_open = kind in (Any, object, inspect.Parameter.empty) or isinstance(kind, str)
            takes_null = is_open or parameters[name].default is None or type(None) in get_args(kind)
            require(value is not None or takes_null, f"{field}.{name} {IS_EMPTY}")
            _require_values(value, f"{field}.{name}", next(filter(is_dataclass, (kind, *get_args(kind))), None))


class StreamCLI(LightningCLI):
    """Parses a command's arguments. Nothing is built until `build` is called."""

    def __init__(
        self, command: str, description: str, arguments: list[str], in_order: bool = False, **extra: dict[str, Any]
    ) -> None:
        """With `in_order`, a config beats the flags before it."""
        self.in_order, self.command, self.extra = in_order, command, extra
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "The `srun` command is available on your system but is not used")
        # As under `python -m`, a class path may name a module in the current folder.
        if "" not in sys.path:
            sys.path.append("")
        epilog = (
            f"Presets: {', '.join(preset_names())}. For the model's and the data's settings, "
            "see --model.help Classifier and --data.help TaskStream, or add --print_config."
        )
        super().__init__(
            ContinualModule,
            Stream,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"cl-replay {command}",
                "description": description,
                "epilog": epilog,
                "parser_mode": PARSER_MODE,
            },
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add_switch = partial(add, action=ActionYesNo, nargs="?", default=False)
        add("--format", type=int, default=CONFIG_FORMAT, help="The version of the config format.")
        add("--ckpt_path", type=str | None, help="A checkpoint. Its config is the default one.")
        add("--extend", type=str | None, help="A finished run to go on from, with a new data.source.")
        add("--keep_samples", type=bool, default=True, help="Save the buffer's samples, for --extend.")
        add("--run_dir", type=str | None, help="Use this folder for the run, not a new one.")
        add("--accept_changed_code", type=bool, default=False, help="Resume although a method's code has changed.")
        add("--keep_task_checkpoints", type=bool, default=False, help="Keep task-N.ckpt, to fork runs from.")
        add(
            "--checkpoint_seconds",
            type=float | None,
            help="Between checkpoints; 0 for every epoch. By default by their cost.",
        )
        add_switch("--compile", help="Train through torch.compile.")
        add_switch("--wandb", help="Log to Weights & Biases too.")
        add(
            "--wandb_args", type=dict[str, Any], default={}, help="For wandb.init: project, entity, name, id, tags."
        )
        add_switch("--wandb_artifact", help="Upload the results and last.ckpt.")
        for name, options in self.extra.items():
            add(f"--{name}", **options)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args([*DEFAULT_CLASSES, *settle(args, self.in_order, self.command == "fit")])
        for name in ("format", "seed_everything", "keep_samples", "wandb_args", "trainer"):
            require(self.config[name] is not None, f"{name} {IS_EMPTY}")
        for name, owner in (("model", None), ("data", None), ("trainer", Trainer)):
            _require_values(self.config[name], name, owner)
        found = self.config["format"]
        require(found <= CONFIG_FORMAT, f"this config has format {found}, from a later cl_replay")
        require(self.config["seed_everything"] is not False, "seed_everything cannot be off: give a number")
        seed = self.config["seed_everything"]
        require(0 <= seed < 2**32, f"seed_everything runs from 0 to 2^32 - 1, not {seed}")
        require(self.config["wandb"] or not self.config["wandb_artifact"], "--wandb_artifact needs --wandb")
        for key in ("data.init_args.source", "data.init_args.remove"):
            path = self.config.get(key)
            if isinstance(path, str) and not known_name(path) and Path(path).expanduser().exists():
                self.config[key] = str(
                    Path(path).expanduser().absolute()
                )  # So that the saved config works anywhere.
        for name in transforms.SETTINGS if self.command == "fit" else ():
            # In one spelling, so that the same transforms make the same run of a sweep.
            if isinstance(given := self.config.get(f"data.init_args.{name}"), list | str):
                described = transforms.Transforms(given, f"data.{name}").described
                self.config[f"data.init_args.{name}"] = described or (False if name == "augment" else None)

    def instantiate_classes(self) -> None:
        """Building is left to `build`, since each command needs other parts."""

    def build(self, part: str) -> Any:
        others = {"model", "data"} - {part}
        config = Namespace(**{key: value for key, value in vars(self.config).items() if key not in others})
        try:
            return self.parser.instantiate(config)[part]
        except ValueError as error:
            cause = error
            while not isinstance(cause, UsageError) and isinstance(cause.__cause__, ValueError):
                cause = cause.__cause__
            raise UsageError(str(cause)) from error

    def config_text(self) -> str:
        config = self.config.clone()
        for key in (*names(UNSAVED), *self.extra):
            config.pop(key, None)
        # A fork or a repeat of this run must not write into its W&B run.
        config["wandb_args"] = {key: value for key, value in config["wandb_args"].items() if key != "id"}
        return self.parser.dump(config, skip_unset=False)
