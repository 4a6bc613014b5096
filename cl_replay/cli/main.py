"""Picks the command. Only the chosen one is imported, so that `--help` is quick."""

import argparse
import io
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version
from typing import NoReturn

from cl_replay.cli.sigterm import ending_on_sigterm
from cl_replay.errors import UsageError

COMMANDS = {
    "demo": ("sweep:demo", "compare a few methods on the digits, and draw a page of plots"),
    "fit": ("fit:fit", "train on a stream of tasks, or resume a run"),
    "test": ("inference:test", "measure a checkpoint on every task that it has learned"),
    "predict": ("inference:predict", "write a checkpoint's predictions as CSV"),
    "export": ("inference:export", "write a checkpoint's model as a torch.export or ONNX file"),
    "sweep": ("sweep:sweep", "run variants with many seeds, locally or on Slurm"),
    "report": ("report:report", "tables with paired intervals, and an HTML page"),
    "workspace": ("report:workspace", "build the ACC and BWT view in W&B"),
    "theory": ("theory:theory", "exact and simulated forgetting in linear regression"),
    "samples": ("inference:samples", "draw each task's samples, with their corruptions"),
}
# torch has no class of its own for a failed allocation on the CPU.
OUT_OF_MEMORY = "allocate memory|out of memory|Storage size calculation overflowed"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="cl-replay",
        description="Concurrent, sequential and hybrid replay for continual learning.",
        epilog="Each command has its own --help. To begin: cl-replay demo",
    )
    parser.add_argument("--version", action="version", version=version("cl-replay"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows gives a redirected stream a code page that lacks most letters.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"  # Without our source line.
    try:
        with ending_on_sigterm() if command == "fit" else nullcontext():
            pkgutil.resolve_name(f"cl_replay.cli.{COMMANDS[command][0]}")(arguments[1:])
    except UsageError as error:
        _fail(error, getattr(error, "EXIT_CODE", 2))
    except OSError as error:
        _fail(error if error.filename else error.strerror or error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        cause = str(error).partition("\n")[0]
        _fail(f"out of memory: lower the batch size, or the size of the model or data. {cause[-200:]}")
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(message: object, exit_code: int = 1) -> NoReturn:
    """Says it in one line."""
    print("error:", *str(message).split(), file=sys.stderr)
    sys.exit(exit_code)
