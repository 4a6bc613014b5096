"""LightningCLI, with presets, and with flags that beat configs in any order."""

import logging
import re
import sys
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from cl_replay.checkpoints.run_state import RunState
from cl_replay.cli.arguments import CONFIG_FORMAT, configs_first, joined, merge, plain_message
from cl_replay.cli.help import short_help
from cl_replay.cli.merging import with_defaults
from cl_replay.data import transforms
from cl_replay.data.readers.named import known_name
from cl_replay.data.stream import Stream
from cl_replay.errors import UsageError, require
from cl_replay.settings.groups import UNSAVED
from cl_replay.training.continual import ContinualModule

_parsers: dict[str, LightningArgumentParser] = {}


@dataclass(kw_only=True)
class Run:
    """The run.

    Args:
        format: The version of the config format.
        ckpt_path: A checkpoint. Its config is the default one.
        extend: A finished run to go on from, with a new data.source.
        keep_samples: Save the buffer's samples, for --extend.
        run_dir: Use this folder for the run, not a new one.
        accept_changed_code: Resume although a method's code has changed.
        keep_task_checkpoints: Keep task-N.ckpt, to fork runs from.
        checkpoint_seconds: Between checkpoints; 0 for every epoch. By default by their cost.
        compile: Train through torch.compile.
        wandb: Log to Weights & Biases too.
        wandb_args: For wandb.init: project, entity, name, id, tags.
        wandb_artifact: Upload the results and last.ckpt.
        print_config: Print every setting, and exit.
    """

    seed_everything: int
    trainer: Trainer
    model: ContinualModule
    data: Stream
    format: int = CONFIG_FORMAT
    ckpt_path: str | None = None
    extend: str | None = None
    keep_samples: bool = True
    run_dir: str | None = None
    accept_changed_code: bool = False
    keep_task_checkpoints: bool = False
    checkpoint_seconds: float | None = None
    compile: bool = False
    wandb: bool = False
    wandb_args: dict[str, Any] = field(default_factory=dict)
    wandb_artifact: bool = False
    print_config: bool = False


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(plain_message(message)) from ex


class StreamCLI(LightningCLI):
    """Parses a command's arguments. Nothing is built until `build` is called."""

    def __init__(
        self, command: str, description: str, arguments: list[str], in_order: bool = False, **extra: dict[str, Any]
    ) -> None:
        """With `in_order`, a config beats the flags before it. `extra` are the command's own flags."""
        if {"-h", "--help"}.intersection(arguments):
            print(short_help(command, description, extra), end="")
            sys.exit(0)
        self.trains, self.extra = command == "fit", extra
        for package in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(package).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "The `srun` command is available on your system but is not used")
        # As under `python -m`, a class path may name a module in the current folder.
        if "" not in sys.path:
            sys.path.append("")
        super().__init__(
            ContinualModule,
            Stream,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults={
                "devices": 1,
                "max_epochs": -1,
                "default_root_dir": "runs",
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"cl-replay {command}",
                "description": description,
                "print_config": None,
            },
            args=joined(arguments) if in_order else configs_first(arguments),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, *args: Any) -> None:
        """A sweep parses hundreds of commands, and building the parser takes longer than using it."""
        if (key := repr([args, self.extra])) not in _parsers:
            super().setup_parser(*args)
            _parsers[key] = self.parser
        self.parser = _parsers[key]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Run, skip={"seed_everything", "trainer", "model", "data"}, instantiate=False)
        for name, options in self.extra.items():
            parser.add_argument(f"--{name}", **options)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if "--help_all" in args:
            parser.parse_args(["--help"])
        if others := [word for word in args if not word.startswith("--") or re.match(r"[^=]*\bhelp(=|$)", word)]:
            if re.match(r"--model\.\w+\.help", others[0]):  # The parser knows a part only through its model.
                others.insert(0, "--model.help=Classifier")
            parser.parse_args(others)  # It prints the help, or names the word that is no flag.
        # With defaults, the parser would check every class's arguments many times over.
        given = parser.parse_object(merge(args, Run, self.trains), defaults=False)
        config = self.config = with_defaults(given, parser.get_defaults())
        seed = config["seed_everything"]
        require(seed is not False and 0 <= seed < 2**32, f"seed_everything runs from 0 to 2^32 - 1, not {seed}")
        require(config["wandb"] or not config["wandb_artifact"], "--wandb_artifact needs --wandb")
        self._standardize(config.get("data.init_args", {}))
        if config.pop("print_config"):
            print(self.config_text(), end="")
            sys.exit(0)

    def _standardize(self, data: Namespace) -> None:
        """Makes paths absolute for the saved config, and spells equal transforms alike for a sweep's keys."""
        for name in ("source", "remove"):
            if data.get(name) and not known_name(data[name]) and (path := Path(data[name]).expanduser()).exists():
                data[name] = str(path.absolute())
        for name in transforms.SETTINGS:
            if self.trains and isinstance(data.get(name), list | str):
                found = transforms.transforms_of(data[name], name)
                data[name] = getattr(found, "described", found)

    def instantiate_classes(self) -> None:
        """Building is left to `build`, since each command needs other parts."""

    def build(self, part: str) -> Any:
        try:
            return self.parser.instantiate(Namespace({part: self.config[part]}))[part]
        except ValueError as error:
            cause = error
            while not isinstance(cause, UsageError) and isinstance(cause.__cause__, ValueError):
                cause = cause.__cause__
            raise UsageError(str(cause) if isinstance(cause, UsageError) else plain_message(str(error))) from error

    @cached_property
    def stream(self) -> Any:
        """With a checkpoint, a table is read as that model reads it."""
        stream = self.build("data")
        if self.config.ckpt_path and self.config.get("data.init_args.label"):
            stream.use_encoding(getattr(RunState.read(self.config.ckpt_path).layout, "encoding", None))
        return stream

    def config_text(self) -> str:
        config = self.config.clone()
        for key in (*UNSAVED, *self.extra):
            config.pop(key)
        config["wandb_args"].pop("id", None)  # A fork or a repeat of this run must not write into its W&B run.
        return self.parser.dump(config, skip_unset=False, skip_validation=True)
