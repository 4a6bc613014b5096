"""`cl-replay sweep`, and `cl-replay demo`, which is one."""

import argparse
import sys
from pathlib import Path

from cl_replay.cli.planner import Planner, require_distinct
from cl_replay.cli.report import report
from cl_replay.common.files import write_json
from cl_replay.common.presets import preset_names
from cl_replay.errors import require
from cl_replay.experiments import slurm
from cl_replay.experiments.identity import decisive, require_unchanged
from cl_replay.experiments.job import Run
from cl_replay.experiments.naming import distinguishing, flatten
from cl_replay.experiments.runs import (
    MANIFEST,
    MANIFEST_FORMAT,
    SELECTION,
    SELECTION_FORMAT,
    TUNING,
    find_runs,
)
from cl_replay.experiments.selection import choose
from cl_replay.experiments.statistics import compare
from cl_replay.experiments.sweep import SWEEPS, Sweep
from cl_replay.experiments.workers import run_locally
from cl_replay.reporting.layout import Style
from cl_replay.reporting.tables import as_terminal
from cl_replay.results.file import RESULTS
from cl_replay.settings.description import describe


def sweep(arguments: list[str], columns: list[str] | None = None) -> None:
    args, flags = _parser().parse_known_args(arguments)
    require(args.jobs > 0, f"--jobs must be above 0, not {args.jobs}")
    spec = Sweep(args.sweep, args.seeds, flags)
    root = (args.output or Path("runs", spec.path.stem)).expanduser().absolute()
    is_a_run = (root / RESULTS).exists() or (root / "last.ckpt").exists()
    require(not is_a_run, f"{root} holds a single run, which would join the table: give another --output")
    planner = Planner(spec, root)
    runs, tuning = planner.reported_runs([]), planner.tuning_runs()
    if planner.keeps_earlier_defaults:
        print(f"An earlier release began {root}, so its runs keep that release's defaults.", file=sys.stderr)
    require_distinct(runs)
    require_distinct(tuning)
    due = _due(tuning, "finished", "diverged")
    if args.dry_run:
        _list(tuning, "tuning: ")
        if due:
            print("The runs of the chosen points follow once these have finished.")
        elif tuning:
            runs = planner.reported_runs(choose(spec, tuning))
        return _list(runs, "")

    def start(due: list[Run], of: str) -> None:
        print(f"{len(due)} of {of} to do, in {root}", flush=True)
        if args.slurm:
            slurm.submit(due, root, spec.file.slurm)
        else:
            run_locally(due, args.jobs)

    # From here on, a report shows no run that was chosen under earlier settings.
    (root / SELECTION).unlink(missing_ok=True)
    _write_manifest(root, runs, spec.baseline)
    if tuning:
        _write_manifest(root / TUNING, tuning, tuning[0].variant)
        if due and not args.tuning_is_over:
            start(due, f"{len(tuning)} tuning runs")
            if args.slurm:
                return slurm.submit_after(due, root, spec.file.slurm, ["sweep", *arguments, "--tuning_is_over"])
        require_unchanged({file: stamp for run in tuning for file, stamp in run.stamps.items()})
        choices = choose(spec, tuning)
        runs = planner.reported_runs(choices)
        _write_manifest(root, runs, spec.baseline)
        write_json(root / SELECTION, {"format": SELECTION_FORMAT, "choices": describe(choices)})

    start(due := _due(runs, "finished"), f"{len(runs)} runs")
    if not args.slurm:
        print(f"\n{as_terminal(compare(find_runs([root])), Style(columns))}", end="")
        if failed := _due(due, "finished"):
            sys.exit(f"error: {len(failed)} of {len(due)} runs did not finish. The same command tries them again.")


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay demo", description="Compare a few methods on the digits.")
    parser.add_argument("--output", type=Path, default=Path("runs/digits"), help="the folder for its runs and page")
    folder = parser.parse_args(arguments).output
    sweep(["digits", f"--output={folder}", "--trainer.accelerator=cpu"], columns=["acc", "bwt", "delta_acc"])
    print("\nFor the plots, open this page in a browser.")
    report([str(folder), f"--output={folder / 'report.html'}"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cl-replay sweep",
        description="Run every variant of a sweep file with every seed. Run it again to carry on.",
        epilog="Any other flag, such as --data.source or --wandb, goes to every run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("sweep", help=f"a file, or one of: {', '.join(preset_names(SWEEPS))}")
    add("--output", type=Path, help="the sweep's folder (runs/NAME)")
    add("--seeds", type=int, nargs="+", help="these seeds, not the file's")
    add("--jobs", type=int, default=1, help="local runs at a time; they may share a GPU")
    add("--slurm", action="store_true", help="submit the runs to Slurm, and return")
    add("--dry_run", "--dry-run", action="store_true", help="list the runs and their states")
    add("--tuning_is_over", action="store_true", help=argparse.SUPPRESS)
    return parser


def _due(runs: list[Run], *done: str) -> list[Run]:
    """The runs in any other state than these. Two variants or conditions may share a folder, which is due once."""
    return list({run.folder: run for run in runs if run.state not in done}.values())


def _write_manifest(folder: Path, runs: list[Run], baseline: str) -> None:
    listed = [
        {"condition": x.condition, "variant": x.variant, "seed": x.seed, "folder": x.folder.name} for x in runs
    ]
    write_json(folder / MANIFEST, {"format": MANIFEST_FORMAT, "baseline": baseline, "runs": listed})


def _list(runs: list[Run], prefix: str) -> None:
    """A line for each run, with the settings that it has set and that are not the same in all."""
    settings = [run.config["settings"] if "function" in run.config else decisive(run.config) for run in runs]
    for run, differing in zip(runs, distinguishing(list(map(flatten, settings))), strict=True):
        own = " ".join(f"{key}={value}" for key, value in differing.items() if value is not None)
        print(f"{run.state:<11} {prefix}{run.name}  {own}  ({run.folder.name})")
