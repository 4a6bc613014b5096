"""`cl-replay report` and `cl-replay workspace`."""

import argparse
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from cl_replay.common.files import atomic_file
from cl_replay.errors import UsageError, require
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import Report, compare
from cl_replay.reporting import tables
from cl_replay.reporting.layout import Style

# The modules that plot are imported where they are needed, so that a table does not wait for torch and matplotlib.
if TYPE_CHECKING:
    from cl_replay.reporting.panels import Panel

FORMATS = {".txt": "terminal", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html", ".pdf": "pdf"}
NOTHING_TO_PLOT = "there is nothing to plot, since no run has finished"


def report(arguments: list[str]) -> None:
    args = _report_parser().parse_args(arguments)
    form = args.format or (FORMATS.get(args.output.suffix.lower(), "") if args.output else "terminal")
    style = Style(**{field.name: getattr(args, field.name) for field in fields(Style)})
    require(form, f"--output must end in {', '.join(FORMATS)}, or give --format")
    require(args.output or form != "pdf", "a PDF needs --output")
    require(
        form not in ("csv", "pdf") or style == Style(),
        "a CSV has every figure and a PDF only plots: leave out the table's flags",
    )
    require(
        form == "latex" or not args.label,
        "--label is for LaTeX: add --format latex, or an --output that ends in .tex",
    )
    require(args.x or not (args.y or args.x_label), "--y and --x_label need --x")
    require(
        not args.x or args.figures or form in ("pdf", "html"),
        "--x draws a plot: add --figures FOLDER, or an --output that ends in .pdf or .html",
    )
    found = compare(find_runs(args.folders), args.baseline, args.only)
    by_setting = None
    if args.x:
        from cl_replay.reporting.by_setting import against_setting

        by_setting = against_setting(found, args.x, args.y, args.x_label)
    if args.figures:
        _save_figures(found, by_setting, args.figures)
    if form == "pdf":
        _save_pdf(found, by_setting, args.output)
    else:
        text = _text(form, Report(found.comparisons, []) if args.table_only else found, style, by_setting)
        if args.output:
            _save(args.output, text.encode())
        else:
            print(text, end="")
    if args.output or form == "csv" or args.table_only:
        for note in found.notes:
            print(f"Note: {note}", file=sys.stderr)


def _report_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cl-replay report", description="Compare runs, paired by seed.")
    add = parser.add_argument
    add("folders", type=_path, nargs="+", help="sweeps, runs, or folders that hold them")
    add("--baseline", help="the variant to compare with (the sweep's, or Concurrent, or the first)")
    add("--only", nargs="+", default=[], metavar="VARIANT", help="show only these, and the baseline")
    add("--format", choices=FORMATS.values(), help="by default, that of --output's ending")
    add("--output", type=_path, help=f"a file ending in {', '.join(FORMATS)}")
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
    add("--figures", type=_path, metavar="FOLDER", help="write each plot there at a column's width, as PDF and CSV")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _text(form: str, report: Report, style: Style, by_setting: "Panel | None") -> str:
    if form == "html":
        from cl_replay.reporting.page import as_html

        return as_html(report, style, by_setting)
    if form == "csv":
        return tables.as_csv(report)
    writers = {"terminal": tables.as_terminal, "markdown": tables.as_markdown, "latex": tables.as_latex}
    return writers[form](report, style)


def _save_pdf(report: Report, by_setting: "Panel | None", path: Path) -> None:
    from cl_replay.reporting.panels import panels_of
    from cl_replay.reporting.plots import WIDE_INCHES, as_pdf

    if by_setting:
        _save_for_paper(by_setting, path, f"{path.stem}-numbers.csv")
    else:
        panels = [panel for comparison in report.comparisons for panel in panels_of(comparison)]
        require(panels, NOTHING_TO_PLOT)
        _save(path, as_pdf(panels, WIDE_INCHES))


def _save_figures(report: Report, by_setting: "Panel | None", folder: Path) -> None:
    from cl_replay.reporting.panels import panels_of

    named = {by_setting.name: by_setting} if by_setting else {}
    for number, comparison in enumerate(report.comparisons, 1):
        prefix = f"{number}-{comparison.condition[:40]}-" if len(report.comparisons) > 1 else ""
        named |= {prefix + panel.name: panel for panel in panels_of(comparison)}
    require(named, NOTHING_TO_PLOT)
    for name, panel in named.items():
        stem = re.sub(r"[^\w-]+", "-", name)
        _save_for_paper(panel, folder / f"{stem}.pdf", f"{stem}.csv")


def _save_for_paper(panel: "Panel", path: Path, numbers: str) -> None:
    from cl_replay.reporting.plots import COLUMN_INCHES, as_csv, as_pdf

    _save(path, as_pdf([panel], COLUMN_INCHES))
    _save(path.with_name(numbers), as_csv(panel).encode())


def _save(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)
    print(f"Saved {path}")


def workspace(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cl-replay workspace",
        description="Save the ACC and BWT view in W&B.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--entity", default="", help="your W&B user or team")
    add("--project", help="by default WANDB_PROJECT, or cl-replay")
    add("--tasks", type=int, help="how many tasks get a panel (10)")
    add("--scenario", choices=["task", "class", "domain"], help="adds its metrics")
    add("--readouts", nargs="+", help="the runs' further readouts, such as NearestMean")
    add("--anytime", action="store_true", help="for runs with model.evaluate_every")
    add("--linear", action="store_true", help="for linear runs: G and F")
    add("--metrics", nargs="+", help="those of model.metrics, or any other key that is logged after a task")
    add("--logged", nargs="+", help="a panel for each of these names that a part logs")
    add("--measure", help="for a Scorecard's own measure, such as loss")
    add("--dry_run", "--dry-run", action="store_true", help="list the panels, and save nothing")
    options = vars(parser.parse_args(arguments))
    is_dry_run = options.pop("dry_run", False)
    require(options["entity"] or is_dry_run, "saving a workspace needs --entity, your W&B user or team")
    from cl_replay.reporting.wandb_log import has_login
    from cl_replay.reporting.workspace import build_workspace

    view = build_workspace(**options)
    if is_dry_run:
        for section in view.sections:
            print(f"{section.name}: {', '.join(getattr(p, 'title', None) or p.table_name for p in section.panels)}")
        return
    require(has_login(), "saving a workspace needs a W&B login: run wandb login")
    try:
        view.save()
    except Exception as error:
        raise UsageError(f"W&B did not save the workspace: {error}") from error
    print(view.url)
