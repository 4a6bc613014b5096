"""`cl-replay demo`."""

import argparse
from pathlib import Path

from cl_replay.cli.report import report
from cl_replay.cli.sweep import sweep


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="cl-replay demo", description="Compare a few methods on the digits.")
    parser.add_argument("--output", type=Path, default=Path("runs/digits"), help="the folder for its runs and page")
    folder = parser.parse_args(arguments).output
    sweep(["digits", f"--output={folder}", "--trainer.accelerator=cpu"], columns=["acc", "bwt", "delta_acc"])
    print("\nFor the plots, open this page in a browser.")
    report([str(folder), f"--output={folder / 'report.html'}"])
