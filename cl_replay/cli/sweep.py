"""`cl-replay sweep`."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from cl_replay.cli.arguments import configs_first
from cl_replay.content import content_of
from cl_replay.errors import require
from cl_replay.experiments import launch
from cl_replay.experiments.identity import DECISIVE_FLAGS, Resolved
from cl_replay.experiments.naming import distinguishing, flatten
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import compare
from cl_replay.experiments.sweep import SWEEPS, Run, Sweep
from cl_replay.presets import preset_names
from cl_replay.reporting.tables import as_terminal
from cl_replay.settings import import_object


def sweep(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cl-replay sweep",
        description="Run every variant of a sweep file with every seed. Run it again to carry on.",
        epilog="Any other flag, such as --data.source or --wandb, goes to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("sweep", help=f"a file, or one of: {', '.join(preset_names(SWEEPS))}")
    parser.add_argument("--output", type=Path, help="the sweep's folder (runs/NAME)")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, not the file's")
    parser.add_argument("--jobs", type=int, default=1, help="local runs at a time")
    parser.add_argument("--slurm", action="store_true", help="submit the runs to Slurm, and return")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="list the runs and their states")
    args, flags = parser.parse_known_args(arguments)
    require(args.jobs > 0, f"--jobs must be above 0, not {args.jobs}")
    spec = Sweep(args.sweep, args.seeds)
    root = (args.output or Path("runs") / spec.path.stem).expanduser().absolute()
    runs = spec.runs(root, _resolve, configs_first(flags))
    if args.dry_run:
        for run, own in zip(runs, _differences(runs), strict=True):
            print(f"{run.state:<11} {run.name}  {own}  ({run.folder.name})")
        return
    spec.write_manifest(root, runs)
    # A variant that overrides its conditions has one folder for all of them.
    due = list({run.folder: run for run in runs if run.state != "finished"}.values())
    announce = partial(print, flush=True)
    announce(f"{len(due)} of {len(runs)} runs to do, in {root}")
    if args.slurm:
        launch.submit_to_slurm(due, root, spec.slurm, announce)
        return
    failed = launch.run_locally(due, args.jobs, announce)
    print(f"\n{as_terminal(compare(find_runs([root])))}", end="")
    if failed:
        sys.exit(f"error: {failed} of {len(due)} runs did not finish. The same command tries them again.")


def _differences(runs: list[Run]) -> list[str]:
    """For each run, the settings that are not the same in all."""
    flats = []
    for run in runs:
        trainer = {flag: run.config["trainer"][flag] for flag in DECISIVE_FLAGS}
        parts = {"model": run.config["model"], "data": run.config["data"], "trainer": trainer}
        flats.append({key: value for name, part in parts.items() for key, value in flatten(part, name).items()})
    return [" ".join(f"{key}={value}" for key, value in own.items()) for own in distinguishing(flats)]


def _resolve(arguments: list[str]) -> Resolved:
    from lightning.pytorch import seed_everything

    from cl_replay.cli.parser import StreamCLI

    cli = StreamCLI("fit", "", arguments, in_order=True)
    require(not (cli.config["ckpt_path"] or cli.config["run_dir"]), "a sweep sets ckpt_path and run_dir itself")
    require(not cli.config["trainer.fast_dev_run"], "fast_dev_run saves no results: try it with cl-replay fit")
    config, content = yaml.safe_load(cli.config_text()), cli.build("model").read_content()
    callbacks = config["trainer"]["callbacks"] or []
    for number, callback in enumerate(callbacks if isinstance(callbacks, list) else [callbacks]):
        content |= content_of(import_object("trainer.callbacks", callback["class_path"]), f"callbacks.{number}")

    def build_stream(seed: int) -> Any:
        seed_everything(seed, verbose=False)
        return cli.build("data")

    build_stream(0)  # Only to refuse bad settings before any run starts.
    return Resolved(config, content, build_stream)
