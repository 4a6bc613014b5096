"""`cl-replay theory`."""

import json
import sys
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from cl_replay import linear
from cl_replay.cli.arguments import PARSER_MODE, plain_message, spell_flags
from cl_replay.errors import UsageError, require
from cl_replay.linear.analysis import PUBLISHED, Analysis
from cl_replay.linear.curves import curve
from cl_replay.replay import Buffer, Everything, TaskBalanced
from cl_replay.replay.plan import Strategy
from cl_replay.reporting import theory_plots
from cl_replay.reporting.theory_table import format_theory

SWEEP_TRIALS = 1000


def theory(arguments: list[str]) -> None:
    if "" not in sys.path:
        sys.path.append("")
    parser = _parser()
    try:
        args = parser.instantiate(parser.parse_args(spell_flags(arguments)))
    except (ArgumentError, ValueError) as error:
        raise UsageError(plain_message(str(error))) from error
    if args.figure:
        given = {word.split("=")[0] for word in arguments if word.startswith("--")}
        fixed = sorted(given - {"--figure", "--output", "--trials", "--seed"})
        require(not fixed, f"--figure has its own setting, so {', '.join(fixed)} cannot apply: use --sweep")
        theory_plots.FIGURES[args.figure](path := _plot_path(args, args.figure), _trials(args), args.seed)
        print(f"Saved {path} and {path.with_suffix('.csv')}")
        return
    require(args.gap is None or args.truths is None, "give --gap or --truths, not both")
    require(args.memory is None or args.buffer is None, "give --memory or --buffer, not both")
    truths = args.truths or linear.EqualGaps(1.0 if args.gap is None else args.gap)
    problem = linear.Problem(args.tasks, args.dim, args.samples, args.noise, truths, args.stored)
    memory = 24 if args.memory is None else args.memory
    buffer = args.buffer or (Everything() if memory == "all" else TaskBalanced(memory))
    kept = f"{type(buffer).__name__}{tuple(buffer.arguments().values())}".replace(",)", ")")
    gap = truths.gap if isinstance(truths, linear.EqualGaps) else None
    title = theory_plots.describe_problem(problem, kept if args.buffer else memory, args.sweep, gap)
    title += f"; true vectors: {type(truths).__name__}" if gap is None else ""
    if args.sweep:
        _sweep(args, buffer, problem, title)
        return
    require(not (args["values"] or args.output), "--values and --output go with --sweep")
    analysis = Analysis(buffer, problem, not args.no_interference, args.trials, args.seed)
    report = analysis.report(args.replay, args.versus)
    print(json.dumps(report, allow_nan=False) if args.json else f"{title}\n\n{format_theory(report)}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="cl-replay theory",
        description="Exact and simulated forgetting F and generalization error G in linear regression.",
        exit_on_error=False,
        parser_mode=PARSER_MODE,
    )
    add = parser.add_argument
    add("--tasks", type=int, default=5, help="How many tasks there are.")
    add("--dim", type=int, default=500, help="The number of weights.")
    add("--samples", type=int | list[int], default=24, help="The samples of every task, or a list.")
    add("--memory", type=int | Literal["all"] | None, help="The capacity, shared evenly (24), or all.")
    add("--noise", type=float, default=0.0, help="The deviation of the noise.")
    add("--gap", type=float | None, help="The squared distance between any two unit true vectors (1).")
    add("--replay", type=Strategy, default={"class_path": "cl_replay.Concurrent"}, help="The strategy.")
    add("--versus", type=Strategy | None, help="A second strategy, to compare with.")
    add("--truths", type=linear.Truths | None, help="In place of --gap: Orthonormal, Clustered or GivenTruths.")
    add("--buffer", type=Buffer | None, help="In place of --memory: any buffer.")
    add("--stored", action="store_true", help="Replay the samples that were trained on, not fresh ones.")
    add("--no_interference", action="store_true", help=f"Use the {PUBLISHED}.")
    add("--trials", type=int | None, help=f"Simulate this many runs (none; {SWEEP_TRIALS} in a plot).")
    add("--seed", type=int, default=0, help="For the simulation, and for random plans and buffers.")
    add("--json", action="store_true", help="Print an object, not a table.")
    add("--sweep", type=Literal["gap", "memory", "dim", "noise"] | None, help="Plot against this setting.")
    add("--values", type=float, nargs="+", help="The sweep's values.")
    add("--figure", type=Literal["strategies", "coefficients", "buffers"] | None, help="Redraw a standard figure.")
    add("--output", type=str | None, help="The plot's file. A CSV file of the same name goes beside it.")
    return parser


def _trials(args: Namespace) -> int:
    return SWEEP_TRIALS if args.trials is None else args.trials


def _plot_path(args: Namespace, default: str) -> Path:
    path = Path(args.output or default).expanduser()
    require(path.suffix in ("", ".csv", ".png", ".pdf", ".svg"), "--output must end in .png, .pdf or .svg")
    return path.with_suffix(".png") if path.suffix in ("", ".csv") else path


def _sweep(args: Namespace, buffer: Buffer, problem: linear.Problem, title: str) -> None:
    values = args["values"] or (theory_plots.GAPS if args.sweep == "gap" else [])
    require(values, f"--sweep {args.sweep} needs --values")
    require(not args.json, "a sweep is written as CSV, not JSON")
    path, curves = _plot_path(args, f"sweep-{args.sweep}"), {}
    for strategy in filter(None, (args.replay, args.versus)):
        name = type(strategy).__name__ + " (versus)" * (type(strategy).__name__ in curves)
        options = (sorted(values), _trials(args), not args.no_interference, args.seed)
        curves[name] = curve(strategy, buffer, problem, args.sweep, *options)
    theory_plots.save_curves(curves, args.sweep, title + f"\n{PUBLISHED}" * args.no_interference, path)
    for note in dict.fromkeys(row["note"] for rows in curves.values() for row in rows if row["note"]):
        print(f"Note: {note}")
    print(f"Saved {path} and {path.with_suffix('.csv')}")
