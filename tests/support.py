"""Small models and runs that the tests share."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from cl_replay import Hybrid
from cl_replay.cli.main import main
from cl_replay.data import TaskStream
from cl_replay.models import Backbone
from cl_replay.replay import PerClass, Recipe, ReviewRecipe
from cl_replay.training import Classifier

ROOT = Path(__file__).parent.parent
LEARNING = Recipe(epochs=2, batch_size=16, decay_at=(1,))
REVIEW = ReviewRecipe(epochs=2, batch_size=4, lr=0.01, decay_at=(1,))
ALWAYS_REVIEW = Hybrid(threshold=1.0, max_reviews=1)


class TinyNet(Backbone):
    """Its BatchNorm sees one value for each sample, like the last block of a ResNet on small images."""

    def __init__(self, dropout: float = 0.0, batch_norm: bool = True):
        self.dropout, self.batch_norm = dropout, batch_norm

    def build(self, shape):
        norm = nn.BatchNorm2d(12) if self.batch_norm else nn.Identity()
        conv = nn.Conv2d(shape[0], 12, tuple(shape[1:]), bias=False)
        return nn.Sequential(conv, norm, nn.Tanh(), nn.Dropout(self.dropout), nn.Flatten())


def tiny_model(replay=ALWAYS_REVIEW, learning=None, review=None, **settings):
    settings = {"backbone": TinyNet(), "buffer": PerClass(4), "seed": 0, **settings}
    learning, review = replace(LEARNING, **learning or {}), replace(REVIEW, **review or {})
    return Classifier(replay, learning=learning, review=review, **settings)


def tiny_stream(npz, **settings):
    return TaskStream(npz, **{"num_tasks": 3, "seed": 0, **settings})


def quiet_trainer(*callbacks, **flags):
    defaults = {"accelerator": "cpu", "logger": False, "max_epochs": -1, "enable_model_summary": False}
    saves = any("Folder" in type(c).__name__ or "Checkpoint" in type(c).__name__ for c in callbacks)
    flags = {**defaults, "enable_checkpointing": saves, "enable_progress_bar": False, **flags}
    return Trainer(callbacks=list(callbacks), **flags)


def fit(model, stream, *callbacks, ckpt_path=None, **flags):
    quiet_trainer(*callbacks, **flags).fit(model, datamodule=stream, ckpt_path=ckpt_path)
    return model


def on(hook, action):
    """A callback that calls `action(module, *the hook's other arguments)`."""
    return type("Spy", (Callback,), {hook: lambda _, trainer, *args: action(*args)})()


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(first, second):
    first, second = (x if isinstance(x, dict) else x.state_dict() for x in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def cli(*arguments):
    main([str(argument) for argument in arguments])


def refused(capsys, *arguments):
    """The one line that a command prints when it is refused."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert stop.value.code not in (0, None)
    return line


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def start_python(*arguments, env=None, **options):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **options)


def run_python(*arguments, **options):
    process = start_python(*arguments, **options)
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, out + err
    return out, err


def wait_for(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


class SaveEachRank(Callback):
    """Lets a test compare what the processes of a distributed run hold at its end."""

    def __init__(self, prefix: str):
        self.prefix = prefix

    def on_fit_end(self, trainer, module):
        state = {"weights": weights(module), "kept": module.memory.kept, "plans": module.history.plans}
        torch.save({**state, "matrix": module.history.matrix}, f"{self.prefix}-{trainer.global_rank}.pt")
