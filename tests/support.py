"""Small models, data, runs and readers that the tests share."""

import csv
import json
import os
import re
import runpy
import socket
import struct
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from cl_replay import Hybrid, Plan, Strategy
from cl_replay.cli.main import main
from cl_replay.data import TaskStream
from cl_replay.linear import GivenTruths, Orthonormal, Problem
from cl_replay.models import Backbone
from cl_replay.replay import PerClass, Recipe, ReviewRecipe
from cl_replay.replay.readouts.base import FACTOR
from cl_replay.training import Classifier

ROOT = Path(__file__).parent.parent
TEST_FOLDERS = sorted({file.parent for file in (ROOT / "tests").rglob("*.py")})
LEARNING = Recipe(epochs=2, batch_size=16, decay_at=(1,))
REVIEW = ReviewRecipe(epochs=2, batch_size=4, lr=0.01, decay_at=(1,))
ALWAYS_REVIEW = Hybrid(threshold=1.0, max_reviews=1)
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
BASE = [0.612, 0.583, 0.655, 0.590, 0.634]
OTHER = [0.620, 0.589, 0.651, 0.607, 0.645]
NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox"])
EXAMPLES = ROOT / "docs" / "examples"
Digits = runpy.run_path(str(EXAMPLES / "classifier.py"))["Digits"]
FAR = Problem(truths=Orthonormal())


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


def uncalibrated(model):
    """So that a readout's scores can be compared with another library's."""
    for fitted in model.method.fitted.values():
        fitted.pop(FACTOR, None)
    return model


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
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, TEST_FOLDERS)), **(env or {})}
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


class Killed(Exception):
    pass


def kill_at(step):
    def kill(module, *_):
        if module.global_step == step:
            raise Killed

    return on("on_train_batch_start", kill)


def outcome(folder):
    found = results(folder)
    del found["train_seconds"]
    saved = torch.load(Path(folder) / "last.ckpt", weights_only=True)
    kept = [positions.tolist() for positions in saved["cl_replay"]["memory"]["kept"]]
    return found, kept, saved["global_step"], {name: x.tolist() for name, x in saved["state_dict"].items()}


def dump(prefix):
    return ["--trainer.callbacks+=support.SaveEachRank", f"--trainer.callbacks.prefix={prefix}"]


def printed_config(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli("fit", "--print_config", *arguments)
    assert stop.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def listed(capsys, *arguments):
    capsys.readouterr()
    cli("sweep", *arguments, "--dry_run")
    return [(line.split()[0], line.split()[-1].strip("()")) for line in capsys.readouterr().out.splitlines()]


def table(capsys, folder):
    capsys.readouterr()
    cli("report", folder, "--format=csv")
    return [row for row in csv.DictReader(capsys.readouterr().out.splitlines()) if row["metric"] != "train_seconds"]


def write_sweep(variants, change=lambda variant, seed, results: None):
    runs = []
    for index, (variant, accuracies) in enumerate(variants.items()):
        for seed, acc in enumerate(accuracies):
            folder = Path("sweep", f"{index}-{seed}")
            runs.append({"condition": "", "variant": variant, "seed": seed, "folder": folder.name})
            if acc is None:
                continue
            plan = {"task": 1, "stages": [[1], [0]], "reason": variant, "scores": {"Cosine": {"0": -0.25}}}
            results = {"format": 1, "complete": True, "measure": "accuracy", "seed": seed, "settings": {}}
            results |= {"matrix": [[0.8, None], [acc, acc]], "acc": acc, "bwt": acc - 0.8, "bwt_final": acc - 0.8}
            results |= {"samples_trained": 1000, "train_seconds": 2, "evaluated_on": "test", "plans": [{}, plan]}
            change(variant, seed, results)
            folder.mkdir(parents=True)
            (folder / "results.json").write_text(json.dumps(results))
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "baseline": "base", "runs": runs}))


def read_records(path):
    """A log of 32 KiB blocks, in which a record is one or more fragments, each behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record  # Here, since W&B is slow to import.

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def load(source, **settings):
    stream = TaskStream(str(source), seed=0, **settings)
    stream.setup()
    return stream


def saved(arrays, save=np.savez, **settings):
    save("data.npz", **arrays)
    return load("data.npz", **settings)


class Bomb:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def write_tree(root, arrays, split, save=lambda image, path, index: image.save(path.with_suffix(".png"))):
    for index, (pixels, name) in enumerate(zip(arrays[f"x{split}"], arrays[f"y{split}"], strict=True)):
        (Path(root) / name).mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(pixels), Path(root, name, f"{index:03}"), index)


def delivery(npz, labels):
    arrays, own = np.load(npz), {}
    for split in ("_train", "_test"):
        chosen = np.isin(arrays[f"y{split}"], labels)
        own |= {f"x{split}": arrays[f"x{split}"][chosen], f"y{split}": NAMES[arrays[f"y{split}"][chosen]]}
    return own


def saved_classes(npz, *labels):
    np.savez(path := f"{'-'.join(NAMES[list(labels)])}.npz", **delivery(npz, labels))
    return path


def digit_tasks(count):
    """Each class is bright in a feature of its own."""
    y = torch.arange(2 * count).repeat_interleave(12)
    x = torch.randn(2, len(y), 64, generator=torch.Generator().manual_seed(0)) / 4 + torch.eye(64)[y]
    return [[TensorDataset(part[y // 2 == task], y[y // 2 == task]) for task in range(count)] for part in x]


def random_problem(seed, tasks, dim, samples, noise=0.0):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=dim) + rng.normal(size=(tasks, dim)) * rng.uniform(0, 1.2, (tasks, 1))
    return Problem(tasks, dim, samples, noise, GivenTruths(vectors / dim**0.5))


class Scripted(Strategy):
    def __init__(self, plans):
        self.plans = plans

    def plan(self, context):
        return Plan(self.plans[context.task])


def write_rows(path, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def customers(count=120, seed=0, classes=("stay", "leave"), month=1):
    """Rows whose class shows, with noise, in `spend`. Every seventh lacks its `age`."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) % len(classes))
    return [
        {
            "customer": f"c{seed}-{number}",
            "date": f"2024-{month:02}-{rng.integers(1, 29):02}",
            "spend": round(rng.normal(100 + 30 * label, 15), 2),
            "age": "" if number % 7 == 3 else int(rng.integers(18, 60)),
            "plan": str(rng.choice(["Basic", "Plus", "Max"])),
            "outcome": classes[label],
        }
        for number, label in enumerate(labels)
    ]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
