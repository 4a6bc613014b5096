"""Train the full-size studies for a few minutes, the most wanted first. Run it again to go on.

Each call leaves the finished runs' results ready to commit.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from keep_results import keep

from cl_replay.experiments.runs import MANIFEST

STUDIES = ["cifar100-5x5", "pycil", "table1"]
GRACE_SECONDS = 25
REHEARSAL = [
    *("--seeds", "0", "--trainer.accelerator=cpu", "--model.backbone=MLP", "--model.backbone.hidden=[8]"),
    *("--model.learning.epochs=1", "--model.review.epochs=1", "--model.first_task=null", "--data.validation=0.9"),
]


def advance(study: str, folder: Path, seconds: float, flags: list[str]) -> int | None:
    """The sweep's exit status, or None if it was stopped."""
    sweep = subprocess.Popen([sys.executable, "-m", "cl_replay", "sweep", study, f"--output={folder}", *flags])
    try:
        return sweep.wait(seconds)
    except subprocess.TimeoutExpired:
        sweep.terminate()  # Its runs save a checkpoint.
        sweep.wait()
        return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --jobs 4, go to each sweep.", allow_abbrev=False
    )
    parser.add_argument("--minutes", type=float, default=9, help="the most that this call takes")
    parser.add_argument("--studies", nargs="+", default=STUDIES)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with one seed and a tiny network")
    args, flags = parser.parse_known_args()
    if not (args.rehearse or torch.accelerator.is_available()):
        parser.error("torch finds no GPU. To try this command without one, add --rehearse")
    runs, results = Path("runs/gpu"), Path("results/gpu")
    if args.rehearse:
        runs, results, flags = Path("runs/rehearsal"), Path("runs/rehearsal-results"), REHEARSAL + flags
    deadline = time.monotonic() + 60 * args.minutes - GRACE_SECONDS
    for study in args.studies:
        folder = runs / Path(study).stem
        status = advance(study, folder, deadline - time.monotonic(), flags)
        if (folder / MANIFEST).exists():
            print(f"{study}: {keep(folder, results / folder.name)} runs are in {results / folder.name}")
        if status is None:
            return print("Time is up. The same command goes on.")
        if status:
            sys.exit(status)
    print("All studies are finished.")


if __name__ == "__main__":
    main()
