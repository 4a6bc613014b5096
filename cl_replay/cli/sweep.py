"""`cl-replay sweep`, and `cl-replay demo`, which is one."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from cl_replay.cli.arguments import configs_first
from cl_replay.cli.report import report
from cl_replay.errors import require
from cl_replay.experiments import slurm
from cl_replay.experiments.grid import Point
from cl_replay.experiments.identity import Resolved, decisive, require_unchanged
from cl_replay.experiments.launch import run_locally
from cl_replay.experiments.naming import distinguishing, flatten_parts
from cl_replay.experiments.runs import SELECTION, SELECTION_FORMAT, TUNING, find_runs, supersede_selection
from cl_replay.experiments.selection import choose
from cl_replay.experiments.statistics import compare
from cl_replay.experiments.sweep import SWEEPS, Run, Sweep
from cl_replay.experiments.workers import local_workers, require_room_on_gpus
from cl_replay.files import write_json
from cl_replay.presets import preset_names
from cl_replay.reporting.layout import Style
from cl_replay.reporting.tables import as_terminal
from cl_replay.results_file import RESULTS

announce = partial(print, flush=True)


def sweep(arguments: list[str], columns: list[str] | None = None) -> None:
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
    args, flags = parser.parse_known_args(arguments)
    require(args.jobs > 0, f"--jobs must be above 0, not {args.jobs}")
    spec = Sweep(args.sweep, args.seeds)
    root = (args.output or Path("runs") / spec.path.stem).expanduser().absolute()
    is_a_run = any((root / name).exists() for name in (RESULTS, "last.ckpt"))
    require(not is_a_run, f"{root} holds a single run, which would join the table: give another --output")
    flags = flags if spec.function else configs_first(flags)
    runs = spec.runs(root, _resolve, flags)
    tuning = spec.tuning_runs(root, _resolve, flags) if spec.select else []
    if args.dry_run:
        _list(tuning, "tuning: ")
        if tuning and _due(tuning):
            print("The runs of the chosen points follow once these have finished.")
        elif tuning:
            runs = spec.chosen_runs(root, _resolve, flags, _chosen(choose(spec, tuning)))
        _list(runs)
        return
    if (
        args.jobs > 1
        and not args.slurm
        and any(x.config.get("trainer", {}).get("accelerator") != "cpu" for x in runs + tuning)
    ):
        require_room_on_gpus(args.jobs)
    workers, choices = local_workers(args.jobs), []
    try:
        if tuning:
            spec.write_manifest(root / TUNING, tuning)
            supersede_selection(root)
            if (due := _due(tuning)) and not args.tuning_is_over:
                announce(f"{len(due)} of {len(tuning)} tuning runs to do, in {root / TUNING}")
                if args.slurm:
                    slurm.submit(due, root, spec.slurm, announce)
                    slurm.submit_after(due, root, spec.slurm, ["sweep", *arguments, "--tuning_is_over"])
                    announce("A further job will choose, and submit the chosen runs.")
                    return
                run_locally(due, workers, announce)
            require_unchanged({name: stamp for run in tuning for name, stamp in run.stamps.items()})
            choices = choose(spec, tuning)
            runs = spec.chosen_runs(root, _resolve, flags, _chosen(choices))
        _record(spec, root, runs, choices)
        # A variant that overrides its conditions has one folder for all of them.
        due = list({run.folder: run for run in runs if run.state != "finished"}.values())
        announce(f"{len(due)} of {len(runs)} runs to do, in {root}")
        if args.slurm:
            slurm.submit(due, root, spec.slurm, announce)
            return
        failed = run_locally(due, workers, announce)
    finally:
        for worker in workers:
            worker.close()
    print(f"\n{as_terminal(compare(find_runs([root])), Style(columns))}", end="")
    if failed:
        sys.exit(f"error: {failed} of {len(due)} runs did not finish. The same command tries them again.")


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay demo", description="Compare a few methods on the digits.")
    parser.add_argument("--output", type=Path, default=Path("runs/digits"), help="the folder for its runs and page")
    folder = parser.parse_args(arguments).output
    sweep(["digits", f"--output={folder}", "--trainer.accelerator=cpu"], columns=["acc", "bwt", "delta_acc"])
    print("\nFor the plots, open this page in a browser.")
    report([str(folder), f"--output={folder / 'report.html'}"])


def _due(tuning: list[Run]) -> list[Run]:
    return list({run.folder: run for run in tuning if run.state != "finished" and not run.diverged}.values())


def _chosen(choices: list[dict[str, Any]]) -> dict[tuple[str, str], Point]:
    return {(each["condition"], each["variant"]): each["tried"][each["chosen"]]["settings"] for each in choices}


def _record(spec: Sweep, root: Path, runs: list[Run], choices: list[dict[str, Any]]) -> None:
    (root / SELECTION).unlink(missing_ok=True)  # So that it never stands beside another choice's runs.
    spec.write_manifest(root, runs)
    if choices:
        write_json(root / SELECTION, {"format": SELECTION_FORMAT, "choices": choices})


def _list(runs: list[Run], prefix: str = "") -> None:
    """A line for each run, with the settings that it has set and that are not the same in all."""
    configs = [run.config for run in runs]
    parts = [
        x["settings"] if "function" in x else decisive(x) | {"model": x["model"], "data": x["data"]}
        for x in configs
    ]
    for run, differing in zip(runs, distinguishing([flatten_parts(each) for each in parts]), strict=True):
        own = " ".join(f"{key}={value}" for key, value in differing.items() if value is not None)
        print(f"{'diverged' if run.diverged else run.state:<11} {prefix}{run.name}  {own}  ({run.folder.name})")


def _resolve(arguments: list[str]) -> Resolved:
    from lightning.pytorch import seed_everything

    from cl_replay.cli.parser import StreamCLI

    cli = StreamCLI("fit", "", arguments, in_order=True)
    for own in ("ckpt_path", "run_dir"):
        require(not cli.config[own], f"a sweep sets {own} itself")
    require("id" not in cli.config["wandb_args"], "with wandb_args.id, all runs would write into one W&B run")
    require(not cli.config["trainer.fast_dev_run"], "fast_dev_run saves no results: try it with cl-replay fit")
    config = yaml.safe_load(cli.config_text())

    def build_stream(seed: int) -> Any:
        seed_everything(seed, verbose=False)
        return cli.build("data")

    # Both are built only to refuse bad settings before any run starts.
    cli.build("model")
    build_stream(0)
    return Resolved.of(config, build_stream)
