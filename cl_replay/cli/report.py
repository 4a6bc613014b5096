"""`cl-replay report` and `cl-replay workspace`."""

import argparse
import os
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path

from cl_replay.errors import UsageError, require
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import compare
from cl_replay.files import atomic_file
from cl_replay.reporting.layout import Style

WRITERS = {
    "terminal": "tables:as_terminal",
    "markdown": "tables:as_markdown",
    "latex": "tables:as_latex",
    "csv": "tables:as_csv",
    "html": "page:as_html",
    "pdf": "plots:as_pdf",
}
SUFFIXES = {".txt": "terminal", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html", ".pdf": "pdf"}
NO_TABLES = "a CSV has every figure and a PDF only plots: leave out the table's flags"
NO_LABEL = "--label is for LaTeX: add --format latex, or an --output that ends in .tex"


def report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay report", description="Compare runs, paired by seed.")
    parser.add_argument("folders", type=Path, nargs="+", help="sweeps, runs, or folders that hold them")
    parser.add_argument("--baseline", help="the variant to compare with (the sweep's, or Concurrent, or the first)")
    parser.add_argument("--format", choices=WRITERS, help="by default, that of --output's ending")
    parser.add_argument("--output", type=Path, help=f"a file ending in {', '.join(SUFFIXES)}")
    add = parser.add_argument_group("the table").add_argument
    add("--columns", nargs="+", metavar="NAME", help="all, or such as: acc bwt delta_acc p_acc seconds")
    add("--side_by_side", "--side-by-side", action="store_true", help="all conditions in one table")
    add("--bold", action="store_true", help="mark the best mean of each metric")
    add("--caption", help="in place of ours, as plain text")
    add("--label", help="for LaTeX's \\ref")
    add("--detect", type=float, metavar="POINTS", help="add the seeds needed to find this difference")
    add("--classes", action="store_true", help="add the classes that lost most, as the HTML page does")
    add("--table_only", "--table-only", action="store_true", help="no notes, and no tuning tables")
    args = parser.parse_args(arguments)
    form = args.format or (SUFFIXES.get(args.output.suffix.lower()) if args.output else "terminal")
    require(form, f"--output must end in {', '.join(SUFFIXES)}, or give --format")
    require(args.output or form != "pdf", "a PDF needs --output")
    style = Style(args.columns, args.side_by_side, args.bold, args.caption, args.label, args.detect, args.classes)
    has_tables = form not in ("csv", "pdf")
    require(has_tables or style == Style(), NO_TABLES)
    require(form == "latex" or not args.label, NO_LABEL)
    found = compare(find_runs([folder.expanduser() for folder in args.folders]), args.baseline)
    write = pkgutil.resolve_name(f"cl_replay.reporting.{WRITERS[str(form)]}")
    shown = replace(found, notes=[], choices=[]) if args.table_only else found
    content = write(shown, style) if has_tables else write(shown)
    if args.output:
        with atomic_file(args.output.expanduser()) as file:
            file.write(content if form == "pdf" else content.encode())
        print(f"Saved {args.output}")
    else:
        print(content, end="")
    if args.output or form == "csv" or args.table_only:
        for note in found.notes:
            print(f"Note: {note}", file=sys.stderr)


def workspace(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay workspace", description="Save the ACC and BWT view in W&B.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", help="by default WANDB_PROJECT, or cl-replay")
    parser.add_argument("--tasks", type=int, default=10, help="how many tasks get a panel")
    parser.add_argument("--scenario", choices=["task", "class", "domain"], default="task", help="adds its metrics")
    parser.add_argument("--readouts", nargs="+", default=[], help="the runs' further readouts, such as NearestMean")
    parser.add_argument("--anytime", action="store_true", help="for runs with model.evaluate_every")
    parser.add_argument("--linear", action="store_true", help="for linear runs: G and F")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="list the panels, and save nothing")
    args = parser.parse_args(arguments)
    from cl_replay.reporting.wandb_log import PROJECT, has_login
    from cl_replay.reporting.workspace import build_workspace

    project = args.project or os.environ.get("WANDB_PROJECT", PROJECT)
    measure = "error" if args.linear else "accuracy"
    view = build_workspace(args.entity, project, args.tasks, measure, args.scenario, args.readouts, args.anytime)
    if args.dry_run:
        for section in view.sections:
            print(f"{section.name}: {', '.join(getattr(p, 'title', None) or p.table_name for p in section.panels)}")
        return
    require(has_login(), "saving a workspace needs a W&B login: run wandb login")
    try:
        view.save()
    except Exception as error:
        raise UsageError(f"W&B did not save the workspace: {error}") from error
    print(view.url)
