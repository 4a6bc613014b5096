"""`cl-replay theory`."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from more_itertools import always_iterable, split_before

from cl_replay import linear
from cl_replay.cli.arguments import joined, plain_message, read_flag
from cl_replay.cli.help import short_help
from cl_replay.cli.merging import Arguments, Setting
from cl_replay.errors import UsageError, require
from cl_replay.linear.analysis import Row, analyse, curve
from cl_replay.linear.thresholds import METRICS
from cl_replay.replay import Buffer, Everything, TaskBalanced
from cl_replay.replay.plan import Strategy
from cl_replay.replay.strategies import Concurrent
from cl_replay.reporting.theory_plots import FIGURES, GAPS, describe_setting, save_curves
from cl_replay.reporting.theory_table import format_theory

DESCRIPTION = "Computes the exact forgetting F and generalization error G of replay in linear regression."
PLOT_TRIALS = 1000


@dataclass
class Flags:
    """Those of the command that are not arguments of `Problem`.

    Args:
        memory: The capacity, shared evenly, or all.
        gap: The squared distance between any two unit true vectors.
        replay: The strategy.
        versus: A second strategy, to compare with.
        truths: In place of --gap: Orthonormal, Clustered or GivenTruths.
        buffer: In place of --memory: any buffer.
        no_interference: Use the published form, which lacks that term.
        trials: Simulate this many runs. By default none, or 1000 in a plot.
        seed: For the simulation, and for random plans and buffers.
        json: Print an object, not a table.
        sweep: Plot against this setting.
        values: The sweep's values.
        figure: Redraw a standard figure.
        output: The plot's file. A CSV file of the same name goes beside it.
    """

    memory: int | Literal["all"] = 24
    gap: float = 1.0
    replay: Strategy = Concurrent()  # noqa: RUF009 (a strategy holds no state)
    versus: Strategy | None = None
    truths: linear.Truths | None = None
    buffer: Buffer | None = None
    no_interference: bool = False
    trials: int | None = None
    seed: int = 0
    json: bool = False
    sweep: Literal["gap", "memory", "dim", "noise"] | None = None
    values: float | list[float] | None = None
    figure: Literal["strategies", "coefficients", "buffers"] | None = None
    output: str | None = None


def theory(arguments: list[str]) -> None:
    if {"-h", "--help"}.intersection(arguments):
        return print(short_help("theory", DESCRIPTION, {}), end="")
    if "" not in sys.path:
        sys.path.append("")
    args, given = _parse(joined(arguments))
    require("gap" not in given or not args.truths, "give --gap or --truths, not both")
    require("memory" not in given or not args.buffer, "give --memory or --buffer, not both")
    buffer = args.buffer or (Everything() if args.memory == "all" else TaskBalanced(args.memory))
    truths = args.truths or linear.EqualGaps(args.gap)
    setting = buffer, linear.Problem(args.tasks, args.dim, args.samples, args.noise, truths, args.stored)
    if not (args.figure or args.sweep):
        require(given.isdisjoint({"values", "output"}), "--values and --output go with --sweep")
        _print_analysis(args, setting)
        return
    path = Path(args.output or args.figure or f"sweep-{args.sweep}").expanduser()
    path = path if path.suffix else path.with_suffix(".png")
    require(path.suffix in (".png", ".pdf", ".svg"), "--output must end in .png, .pdf or .svg")
    trials = PLOT_TRIALS if args.trials is None else args.trials
    if args.figure:
        fixed = sorted(given - {"figure", "output", "trials", "seed"})
        require(not fixed, f"--figure has its own setting, so {', '.join(fixed)} cannot apply: use --sweep")
        FIGURES[args.figure](path, trials, args.seed)
    else:
        _save_sweep(args, setting, path, trials)
    print(f"Saved {path} and {path.with_suffix('.csv')}")


def _parse(words: list[str]) -> tuple[Namespace, set[str]]:
    """All settings, and the names of those that were given. Several values after one flag make a list."""
    parser = ArgumentParser(prog="cl-replay theory", description=DESCRIPTION, exit_on_error=False)
    parser.add_class_arguments(linear.Problem, skip={"truths"}, as_group=False)
    parser.add_class_arguments(Flags, as_group=False)
    if "--help_all" in words:
        parser.parse_args(["--help"])
    try:
        parser.parse_args([word for word in words if re.match(r"[^=]*\bhelp(=|$)", word)])  # Help exits here.
        given: Arguments = {}
        for flag, *more in split_before(words, lambda word: word.startswith("--")):
            name, value = read_flag(flag)
            given = Setting("", Flags).assign(given, name, [value, *more] if more else value)
        return parser.instantiate(parser.parse_object(given)), set(given)
    except (ArgumentError, ValueError) as error:
        raise UsageError(plain_message(str(error))) from error


def _print_analysis(args: Namespace, setting: tuple[Buffer, linear.Problem]) -> None:
    strategies, options = filter(None, (args.replay, args.versus)), (not args.no_interference, args.seed)
    rows = [analyse(strategy, [setting], args.trials, *options)[0] for strategy in strategies]
    if unknown := [row for row in rows if row["generalization"] is None]:
        require(args.trials, f"{'; '.join(unknown[0]['notes'])}. To simulate it, add --trials 1000")
    elif args.versus and args.tasks > 1 and isinstance(setting[1].truths, linear.EqualGaps):
        for metric in METRICS:
            rows[1][f"crossing_gap_{metric}"] = linear.crossing_gap(
                args.replay, args.versus, *setting, metric, *options
            )
    if args.json:
        print(json.dumps(rows[0] | {"versus": rows[1]} if args.versus else rows[0]))
    else:
        title = f"{describe_setting(*setting)}\nAny random plan or buffer is the one draw of seed {args.seed}."
        print(title, *map(format_theory, rows), sep="\n\n")


def _save_sweep(args: Namespace, setting: tuple[Buffer, linear.Problem], path: Path, trials: int) -> None:
    values = sorted(always_iterable(args["values"]))
    require(values or args.sweep == "gap", f"--sweep {args.sweep} needs --values")
    require(not args.json, "a sweep is written as CSV, not JSON")
    curves: dict[str, list[Row]] = {}
    for strategy in filter(None, (args.replay, args.versus)):
        name = type(strategy).__name__
        rows = curve(strategy, setting, args.sweep, values or GAPS, trials, not args.no_interference, args.seed)
        curves[f"{name} (versus)" if name in curves else name] = rows
        for note in dict.fromkeys(note for row in rows for note in row["notes"]):
            print(f"Note on {name}: {note}")
    save_curves(curves, args.sweep, describe_setting(*setting, args.sweep), path)
