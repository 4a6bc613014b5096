"""Whatever has changed since, a run with warm caches equals one with none."""

import importlib
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TinyNet, cli, fit, on, results, same_weights, tiny_model, tiny_stream
from support_sweeps import train_in_this_process
from torch import nn

from cl_replay import Concurrent
from cl_replay.errors import UsageError
from cl_replay.replay import Penalty, Update

FILES = {
    "helper.py": "CONFIG = {'weight': 1.0}\nclass Scale:\n    of_input = 1.0\ndef power():\n    return 2\n",
    "mine.py": """
import helper
from helper import CONFIG
from torch import nn
from cl_replay.data import TaskStream
from cl_replay.replay import Penalty

class Small(Penalty):
    def penalty(self, batch):
        from helper import power
        return CONFIG["weight"] * batch.unmasked.abs().pow(power()).mean()

class Net(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(3, 6, 3), pool

    def forward(self, x):
        x = self.conv(x * helper.Scale.of_input).relu()
        return x.mean((2, 3)) if self.pool == "mean" else x.amax((2, 3))

class Stream(TaskStream):
    pass
""",
    "study.yaml": """
set:
  data.source: data.npz
  data.num_tasks: 2
  data.corruptions: {1: ['rotation:20']}
  model.learning: {epochs: 1, batch_size: 20, lr: 0.05}
  trainer.accelerator: cpu
seeds: 1
variants:
  built-in: {model.backbone: {class_path: MLP, init_args: {hidden: [4], dropout: 0.0}}}
  own:
    data: mine.Stream
    model.objective: mine.Small
    model.freeze_backbone: true
    model.backbone: {class_path: Imported, init_args: {path: mine.Net, args: {pool: mean}, weights: net.pt}}
""",
}
HOOK = """
    def {}(self, batch, *args):
        return batch._replace(x=batch.x // 2) if self.trainer.training else batch
"""
EDITS = {
    "setting": [
        ("study.yaml", "lr: 0.05", "lr: 0.04"),
        ("study.yaml", "dropout: 0.0", "dropout: 0.5"),
        ("study.yaml", "rotation:20", "rotation:40"),
        ("study.yaml", "  trainer.acc", "  trainer.gradient_clip_val: 0.01\n  trainer.acc"),
    ],
    "constant": [
        ("helper.py", "'weight': 1.0", "'weight': 3.0"),
        ("helper.py", "of_input = 1.0", "of_input = 2.0"),
        ("helper.py", "return 2", "return 1"),
    ],
    "backbone": [("study.yaml", "pool: mean", "pool: max"), ("mine.py", ".relu()", ".sin()")],
    "hook": [("mine.py", "    pass", HOOK.format(f"on_{when}_batch_transfer")) for when in ("before", "after")],
}


def change(kind, rng):
    if kind in EDITS:
        name, old, new = rng.choice(EDITS[kind])
        Path(name).write_text(Path(name).read_text().replace(old, new))
        return
    arrays, before = dict(np.load("data.npz")), Path("data.npz").stat()
    arrays["x_train"][rng.randrange(120)] //= 2
    np.savez("data.npz", **arrays)
    os.utime("data.npz", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def sweep(npz, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    train_in_this_process(monkeypatch)
    for name, text in FILES.items():
        Path(name).write_text(text)
    shutil.copy(npz, "data.npz")
    torch.save(nn.ModuleDict({"conv": nn.Conv2d(3, 6, 3)}).state_dict(), "net.pt")

    def forget_modules():
        for name in ("helper", "mine"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def run(name):
        """Each variant's matrix and weights, with the runs and the feature cache of this name."""
        forget_modules()
        monkeypatch.setenv("CL_REPLAY_DATA", f"{name}-data")
        cli("sweep", "study.yaml", f"--output={name}")
        folders = [Path(name, each["folder"]) for each in json.loads(Path(name, "sweep.json").read_text())["runs"]]
        return [(results(each)["matrix"], torch.load(each / "last.ckpt")["state_dict"]) for each in folders]

    yield run
    forget_modules()


def are_same(first, second):
    return all(a == b and same_weights(x, y) for (a, x), (b, y) in zip(first, second, strict=True))


@pytest.mark.parametrize("seed", [1, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 30))])
def test_after_any_change_warm_caches_give_the_run_that_none_give(sweep, seed):
    before = sweep("warm")
    change([*EDITS, "data"][seed % 5], random.Random(seed))
    warm = sweep("warm")
    cold = sweep("cold")
    assert not are_same(before, cold)
    assert are_same(warm, cold)


class ReadsAFile(TinyNet):
    is_pretrained = True

    def build(self, shape):
        network = super().build(shape)
        network.register_forward_hook(lambda _, x, y: y * float(Path("scale.txt").read_text()))
        return network


def test_cached_features_are_checked_for_what_no_key_can_hold(npz, monkeypatch):
    def run():
        return fit(tiny_model(Concurrent(), backbone=ReadsAFile(), freeze_backbone=True), tiny_stream(npz))

    Path("scale.txt").write_text("1")
    run()
    Path("scale.txt").write_text("1.01")
    warm = run()
    monkeypatch.setenv("CL_REPLAY_DATA", "empty")
    assert same_weights(warm, run())


def test_features_that_vary_are_not_computed_in_advance(npz):
    class Noisy(nn.Flatten):
        def forward(self, x):
            return nn.functional.dropout(x.flatten(1))

    known = []
    note = on("on_train_batch_start", lambda module, batch, _: known.append(batch.features is not None))
    for backbone in (Noisy(), nn.Flatten()):
        fit(tiny_model(Concurrent(), backbone=backbone, freeze_backbone=True), tiny_stream(npz), note, max_steps=1)
    assert known == [False, True]


def test_a_write_to_the_samples_outdates_their_features(npz):
    seen = []

    class Look(Penalty):
        def penalty(self, batch):
            seen.append(bool((batch.features == batch.features[0]).all()))
            return 0.0

    blank = on("on_train_batch_start", lambda module, batch, _: batch.x.zero_())
    fit(tiny_model(Concurrent(), objective=Look(), freeze_backbone=True), tiny_stream(npz), blank, max_steps=1)
    assert seen == [True]


def test_a_frozen_backbone_that_a_part_moves_is_refused(npz):
    class Shrink(Update):
        def after_step(self, step):
            step.network.backbone[0].weight.data.mul_(0.5)

    with pytest.raises(UsageError, match="backbone has changed"):
        fit(tiny_model(Concurrent(), update=Shrink(), freeze_backbone=True), tiny_stream(npz))


def test_a_trained_model_refuses_a_stream_with_other_classes_or_samples(npz):
    model = fit(tiny_model(), tiny_stream(npz), max_steps=6)
    with pytest.raises(UsageError, match="other data"):
        fit(model, tiny_stream(npz, seed=1))
