"""`cl-replay report` and `cl-replay workspace`."""

import argparse
import os
import pkgutil
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from cl_replay.errors import UsageError, require
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Report, compare, only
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
    parser.add_argument("--only", nargs="+", metavar="VARIANT", help="show only these, and the baseline")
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
    add = parser.add_argument_group("plots").add_argument
    add("--x", metavar="FLAG", help="plot the score against this setting, or `memory` for the kept samples")
    add("--y", metavar="METRIC", help="with --x, another metric or a cost in place of the score")
    add("--x_label", "--x-label", metavar="TEXT", help="with --x, the axis's label")
    add("--figures", type=Path, metavar="FOLDER", help="write each plot there at a column's width, as PDF and CSV")
    args = parser.parse_args(arguments)
    form = args.format or (SUFFIXES.get(args.output.suffix.lower()) if args.output else "terminal")
    require(form, f"--output must end in {', '.join(SUFFIXES)}, or give --format")
    require(args.output or form != "pdf", "a PDF needs --output")
    style = Style(args.columns, args.side_by_side, args.bold, args.caption, args.label, args.detect, args.classes)
    has_tables = form not in ("csv", "pdf")
    require(has_tables or style == Style(), NO_TABLES)
    require(form == "latex" or not args.label, NO_LABEL)
    require(args.x or not (args.y or args.x_label), "--y and --x_label need --x")
    require(
        not args.x or args.figures or form in ("pdf", "html"),
        "--x draws a plot: add --figures FOLDER, or an --output that ends in .pdf or .html",
    )
    found = compare(find_runs([folder.expanduser() for folder in args.folders]), args.baseline)
    found = only(found, args.only) if args.only else found
    write = pkgutil.resolve_name(f"cl_replay.reporting.{WRITERS[str(form)]}")
    shown = replace(found, notes=[], choices=[]) if args.table_only else found
    by_setting = None
    if args.x:
        from cl_replay.reporting.by_setting import against_setting

        by_setting = against_setting(found, args.x, args.y, args.x_label)
    if args.figures:
        _save_figures(found, by_setting, args.figures.expanduser())
    if by_setting and form == "pdf":
        _save_panel(by_setting, args.output.expanduser(), f"{args.output.stem}-numbers.csv")
    else:
        more = [by_setting] if form == "html" else []
        content = write(shown, style, *more) if has_tables else write(shown)
        if args.output:
            _save(args.output.expanduser(), content)
        else:
            print(content, end="")
    if args.output or form == "csv" or args.table_only:
        for note in found.notes:
            print(f"Note: {note}", file=sys.stderr)


def _save_figures(found: Report, by_setting: Any, folder: Path) -> None:
    from cl_replay.reporting.plots import named_panels

    panels = [
        *named_panels(found),
        *([(re.sub(r"[^\w-]+", "-", by_setting.name), by_setting)] if by_setting else []),
    ]
    require(panels, "there is nothing to plot, since no run has finished")
    for name, panel in panels:
        _save_panel(panel, folder / f"{name}.pdf", f"{name}.csv")


def _save_panel(panel: Any, path: Path, numbers: str) -> None:
    from cl_replay.reporting import plots

    _save(path, plots.for_paper(panel))
    _save(path.with_name(numbers), plots.as_csv(panel))


def _save(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    print(f"Saved {path}")


def workspace(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay workspace", description="Save the ACC and BWT view in W&B.")
    parser.add_argument("--entity", help="your W&B user or team")
    parser.add_argument("--project", help="by default WANDB_PROJECT, or cl-replay")
    parser.add_argument("--tasks", type=int, default=10, help="how many tasks get a panel")
    parser.add_argument("--scenario", choices=["task", "class", "domain"], default="task", help="adds its metrics")
    parser.add_argument("--readouts", nargs="+", default=[], help="the runs' further readouts, such as NearestMean")
    parser.add_argument("--anytime", action="store_true", help="for runs with model.evaluate_every")
    parser.add_argument("--linear", action="store_true", help="for linear runs: G and F")
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        help="those of model.metrics, or any other key that is logged after a task",
    )
    parser.add_argument("--logged", nargs="+", default=[], help="a panel for each of these names that a part logs")
    parser.add_argument("--measure", help="for a Scorecard's own measure, such as loss")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="list the panels, and save nothing")
    args = parser.parse_args(arguments)
    require(args.entity or args.dry_run, "saving a workspace needs --entity, your W&B user or team")
    from cl_replay.reporting.wandb_log import PROJECT, has_login
    from cl_replay.reporting.workspace import build_workspace

    project = args.project or os.environ.get("WANDB_PROJECT", PROJECT)
    require(not (args.linear and args.measure), "--linear has its own measure: leave out --measure")
    measure = args.measure or ("error" if args.linear else "accuracy")
    view = build_workspace(
        args.entity or "",
        project,
        args.tasks,
        measure,
        args.scenario,
        args.readouts,
        args.anytime,
        args.metrics,
        [name.removeprefix("train/") for name in args.logged],
        measure != "accuracy" and not args.linear,
    )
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
