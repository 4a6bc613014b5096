"""Unlike runs never count as one, like runs never count as several, and a run claims only what it did."""

import importlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import ROOT, cli, fit, listed, refused, results, table, tiny_model, tiny_stream
from support_sweeps import train_in_this_process
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, Finetune, Hybrid, Joint, Sequential
from cl_replay.errors import UsageError
from cl_replay.replay import Distillation, OwnLoss
from cl_replay.settings.content import UNKNOWN, content_of, digest
from cl_replay.training import Classifier, RunFolder

MINE = """
from cl_replay import Plan, Strategy

KEEP = [1]

def recent(tasks):
    return tasks[-KEEP[0] :]

class Mine(Strategy):
    def plan(self, context):
        return Plan([[context.task, *recent(context.old)]])
"""


@pytest.fixture
def write_mine(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        Path("mine.py").write_text(text)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()

    write(MINE)
    yield write
    sys.modules.pop("mine", None)


@pytest.fixture
def study(config, npz, write_mine, monkeypatch):
    train_in_this_process(monkeypatch)
    shutil.copy(npz, "data.npz")
    Path("study.yaml").write_text(
        f"base: tiny.yaml\nset: {{data.source: {Path.cwd() / 'data.npz'}, model.learning.epochs: 1}}\nseeds: 2\n"
        "variants:\n  plain: {model.replay: Concurrent}\n  mine: {model.replay: mine.Mine}\n"
    )
    return "study.yaml"


def states(capsys, *arguments):
    return [state for state, _ in listed(capsys, *arguments)][:2]


def change_data(path):
    arrays = dict(np.load(path))
    arrays["x_train"][0, 0, 0, 0] ^= 1
    np.savez(path, **arrays)


def test_a_sweep_follows_the_content_of_its_data_and_code(study, write_mine, capsys):
    cli("sweep", study, "--seeds=0")
    write_mine(f"# A comment.\n{MINE.replace(' = ', '=')}\n\n")
    assert states(capsys, study, "--data.source", shutil.copy("data.npz", "copy.npz")) == ["finished"] * 2
    write_mine(MINE.replace("[1]", "[2]"))
    assert states(capsys, study) == ["finished", "new"]
    write_mine(MINE)
    change_data("data.npz")
    assert states(capsys, study) == ["new", "new"]
    Path("data.npz").unlink()
    assert "data.source" in refused(capsys, "sweep", study)
    assert {row["variant"] for row in table(capsys, "runs/study")} == {"plain", "mine"}


@pytest.mark.parametrize("unrecorded", [(), ("content", "source_fingerprint")])
def test_an_earlier_releases_run_counts_if_it_used_no_own_code_and_the_same_data(study, capsys, unrecorded):
    Path(study).write_text(
        Path(study)
        .read_text()
        .replace(
            "set: {",
            "set: {model.backbone: MLP, model.reestimate_batch_norm: false, "
            "data.standardize: all, data.holdout: rows, ",
        )
    )
    cli("sweep", study, "--seeds=0")
    for folder in list(Path("runs/study").glob("*-seed0-*")):
        kept = {name: x for name, x in results(folder).items() if name not in unrecorded}
        (folder / "results.json").write_text(json.dumps(kept))
        folder.rename(str(folder)[:-2])
    assert [state for state, _ in listed(capsys, study)] == ["finished", "new", "new", "new"]
    change_data("data.npz")
    assert states(capsys, study) == ["new", "new"]


def test_a_released_run_counts_only_with_the_flags_that_it_was_trained_with(capsys):
    release = ROOT / "tests" / "release" / "f2d4316"
    shutil.copytree(release / "sweep", "sweep")
    [config] = Path("sweep").glob("concurrent-seed0-*/config.yaml")
    config.write_text(config.read_text().replace("devices: 1", "devices: 2"))
    command = [release / "sweep.yaml", "--output=sweep", "--seeds=0"]
    assert states(capsys, *command) == ["new", "finished"]
    assert states(capsys, *command, "--trainer.devices=2") == ["finished", "new"]
    assert states(capsys, *command, "--data.source=mnist") == ["new", "new"]


def test_all_that_changes_a_result_makes_a_new_run(config, write_mine, capsys):
    variants = {
        "plain": {},
        "two devices": {"trainer.devices": 2},
        "synchronised": {"trainer.devices": 2, "trainer.sync_batchnorm": True},
        "bfloat16": {"trainer.precision": "bf16-mixed"},
        "compiled": {"compile": True},
        "deterministic": {"trainer.deterministic": True},
        "plugin": {"trainer.plugins": {"class_path": "mine.Rounding"}},
        "callback": {"trainer.callbacks": [{"class_path": "mine.Spy"}]},
        "stream": {"data": "mine.Tasks"},
        "optimizer": {"model.learning.optimizer": "mine.Steps"},
        "null": {"model.learning.optimizer_args": {"foreach": None}},
    }
    code = "from lightning.pytorch import Callback, plugins\nfrom torch.optim import SGD\n"
    code += "from cl_replay.data import TaskStream\nclass Tasks(TaskStream): ...\nclass Steps(SGD): ...\n"
    code += "class Rounding(plugins.Precision): ...\nclass Spy(Callback): ...\n"
    spec = {"base": config, "set": {"model.backbone": "MLP"}, "seeds": 1, "variants": variants}
    Path("study.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    write_mine(code)
    before = listed(capsys, "study.yaml")  # Variants that came to the same run would be refused.
    write_mine(f"{code}WEIGHT = 2")
    after = listed(capsys, "study.yaml", "--trainer.max_steps=5", "--trainer.accelerator=auto")
    changed = [name for name, old, new in zip(variants, before, after, strict=True) if old != new]
    assert changed == ["plugin", "callback", "stream", "optimizer"]


@pytest.mark.parametrize("edit", [lambda: Path("mine.py").write_text(f"{MINE}KEEP = [2]"), Path("data.npz").unlink])
def test_a_run_does_not_start_once_its_code_or_data_has_changed(config, npz, write_mine, monkeypatch, capsys, edit):
    def train(runs, jobs):
        edit()
        runs[0].folder.mkdir()
        runs[0].train()

    monkeypatch.setattr("cl_replay.cli.sweep.run_locally", train)
    Path("study.yaml").write_text("base: tiny.yaml\nseeds: 1\nvariants: {a: {model.replay: mine.Mine}}")
    command = "sweep", "study.yaml", "--data.source", shutil.copy(npz, "data.npz")
    assert "has changed since the sweep began" in refused(capsys, *command)
    assert not list(Path("runs").rglob("results.json"))


@pytest.fixture
def digest_after(monkeypatch, tmp_path):
    """Writes files, and gives the digest of what a path names as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def find(files, value, path="kit.part.loss"):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text.replace("VALUE", value))
        importlib.invalidate_caches()
        found = content_of({"path": path}, "model")["model.path"]
        for name in [name for name in sys.modules if name.partition(".")[0] in ("kit", "helper")]:
            del sys.modules[name]
        return found

    return find


@pytest.mark.parametrize(
    ("top", "inside", "file"),
    [
        ("from helper import CONFIG", "pass", "helper.py"),
        ("", "import helper as other", "helper.py"),
        ("", "import helper.deep.values", "helper/deep/values.py"),
        ("from helper import *", "pass", "helper/__init__.py"),
        ("", "from . import values", "kit/values.py"),
        ("", "from .deep.values import CONFIG", "kit/deep/values.py"),
        ("from . import between", "pass", "helper.py"),
        ("", "pass", "kit/__init__.py"),
        ("import importlib", "importlib.import_module('helper')", "helper.py"),
        ("import importlib", "importlib.import_module('.values', __package__)", "kit/values.py"),
    ],
)
def test_an_edit_is_seen_in_every_file_that_is_imported(digest_after, top, inside, file):
    files = {"kit/part.py": f"{top}\ndef loss():\n    {inside}", "kit/between.py": "import helper"}
    files[file] = "CONFIG = VALUE"
    first = digest_after(files, "1")
    assert (
        first == digest_after(files | {"kit/unused.py": "A = 1"}, "(1)  # A comment.") != digest_after(files, "2")
    )


@pytest.mark.parametrize("file", ["kit/values.py", "kit-1.dist-info/METADATA"])
def test_an_installed_package_counts_by_its_version_and_its_files(digest_after, monkeypatch, file):
    Path("site-packages").mkdir()
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    monkeypatch.setattr(
        "cl_replay.settings.content.packages_distributions", lambda: {"kit": ["kit"]}
    )  # It is slow.
    files = {"kit/part.py": "def loss(): ...", "kit-1.dist-info/METADATA": "Version: 1", file: "Version: VALUE"}
    files = {f"site-packages/{name}": text for name, text in files.items()}
    assert digest_after(files, "1") == digest_after(files, "1") != digest_after(files, "2")


def test_code_that_no_file_shows_whole_is_beyond_comparison():
    exec("class Mine: ...", notebook := {"__name__": "a notebook"})
    assert digest(notebook["Mine"]) == digest(weighted(1)) == digest(partial(lambda x: x)) == UNKNOWN
    assert digest(weighted) != UNKNOWN


def test_a_backbones_subfolders_count_unless_they_are_hidden():
    def after(name, text):
        Path("net", name).parent.mkdir(parents=True, exist_ok=True)
        Path("net", name).write_text(text)
        return content_of({"backbone": {"name": "net"}}, "model")

    assert after("pooling/config", "mean") == after(".git/refs/main", "a") != after("pooling/config", "cls")


def test_weights_count_in_a_folder_and_in_a_file_with_no_suffix():
    Path("net").mkdir()
    found = []
    for text in ("a", "b"):
        Path("net/weights").write_text(text)
        found += content_of({"backbone": {"name": "net", "weights": "net/weights"}}, "model").values()
    assert len(found) == 4 and not set(found[:2]) & set(found[2:])


def test_a_checkpoint_with_no_digest_of_code_goes_on_and_still_compares_files(config, write_mine, capsys):
    torch.save(nn.Flatten().state_dict(), "weights.pt")
    backbone = "{class_path: Imported, init_args: {path: torch.nn.Flatten, weights: weights.pt}}"
    flags = ["--model.replay=mine.Mine", f"--model.backbone={backbone}", "--trainer.max_steps=6"]
    cli("fit", "--config", config, *flags, "--run_dir=run")
    checkpoint = torch.load("run/last.ckpt")
    del checkpoint["cl_replay"]["content"]["model.replay"]
    torch.save(checkpoint, "run/last.ckpt")
    resume, weights = (
        ["fit", "--ckpt_path=run/last.ckpt", "--trainer.max_steps=-1"],
        Path("weights.pt").read_bytes(),
    )
    torch.save({}, "weights.pt")
    assert "of model.backbone.weights differ" in refused(capsys, *resume)
    Path("weights.pt").write_bytes(weights)
    with pytest.warns(UserWarning, match="model.replay cannot be compared"):
        cli(*resume)
    assert results("run")["complete"] and not results("run")["forks"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs: 1", "epochs: 1, model.seed: 0, data.seed: 0", "every seed would be the same run"),
        ("mine.Mine}", "Concurrent, model.learning.lr: 0.05}", "plain and mine come to the same run"),
        ("seeds: 2", "seeds: 2\nconditions: {a: {}, b: {data.augment: false}}", "a and b come to the same runs"),
    ],
)
def test_like_runs_are_refused(study, capsys, old, new, message):
    Path(study).write_text(Path(study).read_text().replace(old, new))
    assert message in refused(capsys, "sweep", study)


def test_a_variants_config_beats_set_and_the_dry_run_shows_what_differs(capsys):
    Path("long.yaml").write_text("model: {learning: {epochs: 7, lr: 0.7}}")
    Path("study.yaml").write_text(
        "base: cifar100-best\nset: {model.learning.epochs: 3}\nseeds: 1\nvariants:\n  best: {}\n"
        "  papers: {config: cifar100-cpu}\n  long: {model.learning.lr: 0.1, config: long.yaml}"
    )
    cli("sweep", "study.yaml", "--dry_run")
    best, papers, long = (set(line.split()) for line in capsys.readouterr().out.splitlines())
    assert {"model.objective=Distillation", "model.learning.epochs=3"} <= best
    assert {"model.objective=CrossEntropy", "model.replay=Hybrid", "model.learning.epochs=3"} <= papers
    assert {"model.learning.epochs=7", "model.learning.lr=0.1"} <= long


def weighted(weight):
    return lambda logits, y: weight * cross_entropy(logits, y)


class Private:
    def __init__(self, weight):
        self._weight = weight


@pytest.mark.parametrize(
    "make", [Private, lambda x: Private({"w": [x]}), lambda x: nn.Sequential(nn.Linear(2, 2), nn.Dropout(x))]
)
def test_the_values_that_an_object_holds_count(make):
    assert digest(make(0.1)) == digest(make(0.1)) != digest(make(0.2))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: partial(cross_entropy, label_smoothing=x),
        lambda x: nn.CrossEntropyLoss(torch.tensor([x, 1.0])),
    ],
)
def test_two_losses_are_told_apart_by_a_resume_and_a_report(npz, make, capsys):
    fit(tiny_model(objective=OwnLoss(make(0.1))), tiny_stream(npz), RunFolder("runs/a"), max_steps=6)
    with pytest.raises(UsageError, match=r"model\.objective\.function differ from the checkpoint's"):
        fit(tiny_model(objective=OwnLoss(make(0.2))), tiny_stream(npz), ckpt_path="runs/a/last.ckpt")
    fit(tiny_model(objective=OwnLoss(make(0.1))), tiny_stream(npz), RunFolder(), ckpt_path="runs/a/last.ckpt")
    for folder, value, seed in (("b", 0.1, 1), ("c", 0.2, 2)):
        model = tiny_model(objective=OwnLoss(make(value)), seed=seed)
        fit(model, tiny_stream(npz, seed=seed), RunFolder(f"runs/{folder}"))
    assert [row["seeds"] for row in table(capsys, "runs") if row["metric"] == "acc"] == ["2", "1"]


def test_an_object_that_shows_nothing_is_said_to_be_beyond_comparison(npz):
    class Loss:
        def __init__(self):
            self.handle = iter(lambda: 0, 1)

        def __call__(self, logits, y):
            return cross_entropy(logits, y)

    assert digest(Loss()) == UNKNOWN
    fit(tiny_model(objective=OwnLoss(Loss())), tiny_stream(npz), RunFolder("run"))
    assert "model.objective.function cannot be compared between runs." in results("run")["notes"]


def test_changed_code_resumes_only_when_asked_to(config, write_mine, capsys):
    cli("fit", "--config", config, "--model.replay=mine.Mine", "--run_dir=run", "--trainer.max_steps=6")
    write_mine(MINE.replace("[1]", "[2]"))
    resume = ["fit", "--ckpt_path=run/last.ckpt", "--trainer.max_steps=-1"]
    assert "--accept_changed_code" in refused(capsys, *resume)
    cli(*resume, "--accept_changed_code=true")
    assert results("run")["forks"] == [{"at_task": 1, "changed": ["model.replay"]}]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (lambda model, stream: model, "objective", Distillation()),
        (lambda model, stream: model.replay, "threshold", 0.5),
        (lambda model, stream: model.backbone, "dropout", 0.5),
        (lambda model, stream: stream, "augment", True),
    ],
)
def test_an_argument_that_is_assigned_later_is_refused_before_training(npz, owner, name, value):
    model, stream = tiny_model(Hybrid(max_reviews=1)), tiny_stream(npz)
    setattr(owner(model, stream), name, value)
    with pytest.raises(UsageError, match=f"{name} was assigned"):
        fit(model, stream, RunFolder("run"))
    assert not Path("run").exists()


def test_a_change_to_a_default_does_not_reach_the_next_model():
    Classifier().buffer.samples = 1
    assert Classifier().buffer.samples == 50


def test_forks_of_different_parents_stay_apart(npz, capsys):
    for seed, parent in enumerate([Concurrent(), Concurrent(), Finetune()]):
        fit(tiny_model(parent, seed=seed), tiny_stream(npz, seed=seed), RunFolder(f"{seed}", True))
        model, stream = tiny_model(Sequential(), seed=seed), tiny_stream(npz, seed=seed)
        fit(model, stream, RunFolder(f"forks/{seed}"), ckpt_path=f"{seed}/task-1.ckpt")
    rows = {row["variant"]: row["seeds"] for row in table(capsys, "forks") if row["metric"] == "acc"}
    assert rows == {"Sequential, parent0.replay=Concurrent": "2", "Sequential, parent0.replay=Finetune": "1"}


@pytest.mark.parametrize(("parent", "child", "task"), [(Concurrent(), Joint(), 0), (Joint(), Concurrent(), 2)])
def test_a_fork_to_or_from_joint_training_is_refused(npz, parent, child, task):
    fit(tiny_model(parent), tiny_stream(npz), RunFolder("parent", keep_task_checkpoints=True))
    with pytest.raises(UsageError, match="start a new run"):
        fit(tiny_model(child), tiny_stream(npz), ckpt_path=f"parent/task-{task}.ckpt")


def test_test_counts_finished_tasks_alone(config, capsys):
    cli("fit", "--config", config, "--run_dir=run", "--trainer.max_steps=9", "--data.scenario=class")
    capsys.readouterr()
    cli("test", "--ckpt_path=run/last.ckpt")
    out = capsys.readouterr().out
    assert "task 0" in out and "\ntask 1" not in out and "from inside task 1" in out


def test_fit_and_test_agree_in_bfloat16(capsys):
    flags = [
        "--model.backbone=MLP",
        "--model.learning.epochs=1",
        "--model.learning.lr=0.001",
        "--data.scenario=class",
    ]
    cli("fit", "--data.source=digits", *flags, "--trainer.precision=bf16-true", "--run_dir=run")
    capsys.readouterr()
    cli("test", "--ckpt_path=run/last.ckpt")
    shown = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("task ")]
    assert shown == [f"{100 * value:.2f}" for value in results("run")["matrix"][-1]]
