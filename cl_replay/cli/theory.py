"""`cl-replay theory`."""

import json
import sys
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from cl_replay import linear
from cl_replay.cli.arguments import plain_message, spell_flags
from cl_replay.errors import UsageError, require
from cl_replay.linear.analysis import Row, analyse, curve
from cl_replay.linear.simulator import Setting
from cl_replay.linear.thresholds import METRICS
from cl_replay.replay import Buffer, Everything, TaskBalanced
from cl_replay.replay.plan import Strategy
from cl_replay.reporting.theory_plots import AXIS_LABELS, FIGURES, GAPS, describe_setting, save_curves
from cl_replay.reporting.theory_table import format_theory

PLOT_TRIALS = 1000


def theory(arguments: list[str]) -> None:
    if "" not in sys.path:
        sys.path.append("")
    parser = _parser()
    try:
        args = parser.instantiate(parser.parse_args(spell_flags(arguments)))
    except (ArgumentError, ValueError) as error:
        raise UsageError(plain_message(str(error))) from error
    if not (args.figure or args.sweep):
        require(not (args["values"] or args.output), "--values and --output go with --sweep")
        _print_analysis(args, _setting(args))
        return
    path = Path(args.output or args.figure or f"sweep-{args.sweep}").expanduser()
    path = path if path.suffix else path.with_suffix(".png")
    require(path.suffix in (".png", ".pdf", ".svg"), "--output must end in .png, .pdf or .svg")
    trials = PLOT_TRIALS if args.trials is None else args.trials
    if args.figure:
        given = {word.split("=")[0] for word in arguments if word.startswith("--")}
        fixed = sorted(given - {"--figure", "--output", "--trials", "--seed"})
        require(not fixed, f"--figure has its own setting, so {', '.join(fixed)} cannot apply: use --sweep")
        FIGURES[args.figure](path, trials, args.seed)
    else:
        _save_sweep(args, _setting(args), path, trials)
    print(f"Saved {path} and {path.with_suffix('.csv')}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="cl-replay theory",
        description="Exact and simulated forgetting F and generalization error G in linear regression.",
        exit_on_error=False,
    )
    parser.add_class_arguments(linear.Problem, skip={"truths", "stored"}, as_group=False)
    add = parser.add_argument
    add("--memory", type=int | Literal["all"] | None, help="The capacity, shared evenly (24), or all.")
    add("--gap", type=float | None, help="The squared distance between any two unit true vectors (1).")
    add("--replay", type=Strategy, default={"class_path": "cl_replay.Concurrent"}, help="The strategy.")
    add("--versus", type=Strategy | None, help="A second strategy, to compare with.")
    add("--truths", type=linear.Truths | None, help="In place of --gap: Orthonormal, Clustered or GivenTruths.")
    add("--buffer", type=Buffer | None, help="In place of --memory: any buffer.")
    add("--stored", action="store_true", help="Replay the samples that were trained on, not fresh ones.")
    add("--no_interference", action="store_true", help="Use the published form, which lacks that term.")
    add("--trials", type=int, help=f"Simulate this many runs (none; {PLOT_TRIALS} in a plot).")
    add("--seed", type=int, default=0, help="For the simulation, and for random plans and buffers.")
    add("--json", action="store_true", help="Print an object, not a table.")
    add("--sweep", choices=list(AXIS_LABELS), help="Plot against this setting.")
    add("--values", type=float, nargs="+", help="The sweep's values.")
    add("--figure", choices=list(FIGURES), help="Redraw a standard figure.")
    add("--output", help="The plot's file. A CSV file of the same name goes beside it.")
    return parser


def _setting(args: Namespace) -> Setting:
    require(args.gap is None or args.truths is None, "give --gap or --truths, not both")
    require(args.memory is None or args.buffer is None, "give --memory or --buffer, not both")
    truths = args.truths or linear.EqualGaps(1.0 if args.gap is None else args.gap)
    memory = 24 if args.memory is None else args.memory
    buffer = args.buffer or (Everything() if memory == "all" else TaskBalanced(memory))
    return buffer, linear.Problem(args.tasks, args.dim, args.samples, args.noise, truths, args.stored)


def _print_analysis(args: Namespace, setting: Setting) -> None:
    strategies, options = list(filter(None, (args.replay, args.versus))), (not args.no_interference, args.seed)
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
        print(describe_setting(*setting), *map(format_theory, rows), sep="\n\n")


def _save_sweep(args: Namespace, setting: Setting, path: Path, trials: int) -> None:
    values = args["values"] or (GAPS if args.sweep == "gap" else [])
    require(values, f"--sweep {args.sweep} needs --values")
    require(not args.json, "a sweep is written as CSV, not JSON")
    curves: dict[str, list[Row]] = {}
    for strategy in filter(None, (args.replay, args.versus)):
        name = type(strategy).__name__
        rows = curve(strategy, setting, args.sweep, sorted(values), trials, not args.no_interference, args.seed)
        curves[f"{name} (versus)" if name in curves else name] = rows
        for note in dict.fromkeys(note for row in rows for note in row["notes"]):
            print(f"Note on {name}: {note}")
    save_curves(curves, args.sweep, describe_setting(*setting, args.sweep), path)
