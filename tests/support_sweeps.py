"""A sweep's runs without their processes, which take seconds to start."""

import sys
from contextlib import suppress

from cl_replay.errors import DivergedError


def train_in_this_process(monkeypatch):
    """Returns a list, to which the folder of each run that is started is added."""
    folders = []

    def train(runs, jobs):
        for run in runs:
            folders.append(run.folder)
            run.folder.mkdir(parents=True, exist_ok=True)
            with suppress(SystemExit, DivergedError):
                run.train()

    monkeypatch.setattr(sys, "argv", ["cl-replay"])
    monkeypatch.setattr("cl_replay.cli.sweep.run_locally", train)
    return folders
