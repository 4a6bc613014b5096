import csv
import re
import signal
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from PIL import Image
from support import TinyNet, cli, printed_config, refused, results, start_python
from torch import nn

from cl_replay.cli.parser import StreamCLI
from cl_replay.common.presets import preset_names
from cl_replay.training import StreamProgress


def logged(folder):
    return list(csv.DictReader((Path(folder) / "metrics.csv").read_text().splitlines()))


def test_progress_claims_no_number_of_stages_while_the_strategy_may_add_more(config, capsys):
    cli("fit", "--config", config, "--model.replay=ReviewForgotten", "--model.replay.checks=2")
    out = capsys.readouterr().out
    assert "task 1, stage 1 (learning)" in out and "stage 1/" not in out


def test_a_run_reads_well_and_logs_what_it_saves(config, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cli("fit", "--config", config)
    out, err = capsys.readouterr()
    [folder] = Path("runs").iterdir()
    found = results(folder)
    assert ([str(each.message) for each in caught], err) == ([], "")
    assert "Task 1: [new] [0]  (1 of 1 old tasks scored below 1)" in out
    assert "task 2, stage 2/2 (review), epoch 2/2" in out
    assert f"ACC {100 * found['acc']:.2f}   BWT {100 * found['bwt']:.2f}" in out
    assert (found["format"], found["complete"], found["matrix"][0][1:]) == (1, True, [None, None])
    assert found["acc"] == pytest.approx(np.mean(found["matrix"][-1]))
    assert found["train_seconds"] > 0
    rows = [row for row in logged(folder) if row["task"]]
    assert rows[0]["bwt"] == ""
    for name in ("acc", "bwt", "bwt_final", "forgetting"):
        assert float(rows[-1][name]) == found[name]
    assert [float(rows[-1][f"accuracy/task_{task}"]) for task in range(3)] == found["matrix"][-1]


def test_a_resume_stays_in_its_folder_and_the_config_alone_starts_a_new_run(config, capsys):
    cli("fit", "--config", config, "--trainer.max_steps", 10)
    [folder] = Path("runs").iterdir()
    assert f"cl-replay fit --ckpt_path {folder}/last.ckpt --trainer.max_steps -1" in capsys.readouterr().err
    early = [row["train/epoch_loss"] for row in logged(folder)]
    cli(
        "fit",
        "--config",
        folder / "config.yaml",
        "--ckpt_path",
        folder / "last.ckpt",
        "--trainer.max_steps",
        -1,
    )
    assert list(Path("runs").iterdir()) == [folder]
    assert [row["train/epoch_loss"] for row in logged(folder)][: len(early)] == early
    before = {path: path.read_bytes() for path in folder.iterdir()}

    cli("fit", "--config", folder / "config.yaml")
    [other] = set(Path("runs").iterdir()) - {folder}
    assert results(other)["matrix"] == results(folder)["matrix"]
    assert logged(other) == logged(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_resume_with_other_flags_is_refused_and_changes_nothing(config, capsys):
    cli("fit", "--config", config, "--run_dir", "run", "--trainer.max_steps", 6)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    line = refused(capsys, "fit", "--ckpt_path", "run/last.ckpt", "--model.learning.lr", 0.2)
    assert "model.learning.lr was 0.05 and is now 0.2" in line
    assert "already holds a run" in refused(capsys, "fit", "--config", config, "--run_dir", "run")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_fork_with_one_flag(config):
    cli("fit", "--config", config, "--run_dir", "parent", "--keep_task_checkpoints", "true")
    cli("fit", "--ckpt_path", "parent/task-1.ckpt", "--model.replay", "Sequential")
    [fork] = map(results, Path("runs").iterdir())
    assert fork["matrix"][:2] == results("parent")["matrix"][:2]
    assert fork["plans"][2]["stages"] == [[2], [0], [1]]


def test_a_users_strategy_and_backbone_by_class_path(config):
    Path("mine.py").write_text("""
from torch import nn
from cl_replay import Plan, Strategy

class Recent(Strategy):
    def __init__(self, tasks: int = 2):
        self.count = tasks

    def plan(self, context):
        return Plan([[context.task, *context.old[-self.count:]]])

class Net(nn.Sequential):
    def __init__(self, width: int):
        super().__init__(nn.Flatten(), nn.Linear(192, width))
""")
    strategy = ["--model.replay", "mine.Recent", "--model.replay.tasks", 1]
    backbone = ["--model.backbone", "mine.Net", "--model.backbone.width", 7]
    cli("fit", "--config", config, "--run_dir", "run", *strategy, *backbone)
    assert results("run")["plans"][2]["stages"] == [[2, 1]]
    cli("predict", "--ckpt_path", "run/last.ckpt", "--output", "out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 43


def test_test_and_predict_agree_with_the_run(config, npz, capsys):
    cli("fit", "--config", config, "--run_dir", "run", "--model.learning.lr", 0.002)
    found = results("run")
    capsys.readouterr()
    cli("test", "--ckpt_path", "run/last.ckpt")
    numbers = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:]]
    assert numbers == [f"{100 * value:.2f}" for value in (found["acc"], *found["matrix"][-1])]
    assert found["acc"] < 1

    cli("predict", "--ckpt_path", "run/last.ckpt", "--task", 1)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert np.mean([row["prediction"] == row["label"] for row in rows]) == found["matrix"][-1][1]

    data = np.load(npz)
    np.save("new.npy", data["x_test"][np.isin(data["y_test"], found["class_order"][2:4])])
    cli("predict", "--ckpt_path", "run/last.ckpt", "--task", 1, "--input", "new.npy")
    again = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [row["prediction"] for row in again] == [row["prediction"] for row in rows]
    assert "--task" in refused(capsys, "predict", "--ckpt_path", "run/last.ckpt", "--input", "new.npy")


def test_a_sheet_has_a_row_more_for_a_corrupted_task(config):
    cli("samples", "--config", config, "--output", "clean.png")
    cli("samples", "--config", config, "--data.corruptions", "{1: [rotation]}")
    heights = [np.asarray(Image.open(name)).shape[0] for name in ("clean.png", "samples.png")]
    assert heights[1] / heights[0] == pytest.approx(4 / 3, abs=0.03)


def parsed(*arguments):
    return StreamCLI("fit", "", list(arguments)).config


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_changes_strategy_with_one_flag_in_any_position(preset):
    before = parsed("--model.replay", "Sequential", "-c", preset)
    assert before == parsed(f"--config={preset}", "--model.replay=Sequential")
    assert before["model.init_args.replay.class_path"] == "cl_replay.Sequential"


def test_the_best_preset_differs_from_the_cpu_one_in_strategy_and_objective_alone(capsys):
    flags = ["--model.replay=Concurrent", "--model.objective=distillation"]
    assert printed_config(capsys, "--config=cifar100-best") == printed_config(
        capsys, "--config=cifar100-cpu", *flags
    )


def test_defaults_are_the_demo_or_with_a_source_the_papers(capsys):
    assert printed_config(capsys) == printed_config(capsys, "--config", "demo")
    model = printed_config(capsys, "--data.source", "cifar100")["model"]["init_args"]
    keys = ("epochs", "batch_size", "lr", "momentum", "weight_decay", "decay_at", "decay")
    assert [model["learning"][key] for key in keys] == [30, 128, 0.05, 0.9, 1e-4, [20], 0.1]
    assert [model["review"][key] for key in keys] == [30, 64, 0.001, 0.9, 1e-3, [12, 24], 0.1]
    assert (model["backbone"]["init_args"]["width"], model["buffer"]["init_args"]) == (64, {"samples": 50})


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.learning.epoch_count", 3], "epoch_count"),
        (["--data.num_taks", 3], "num_taks"),
        (
            ["--model.replay", "Hybird"],
            "error: model.replay: 'Hybird' is neither a built-in class nor a class path",
        ),
        (["--data.scenario", "klass"], "error: data.scenario: choose from ['task', 'class', 'domain']"),
        (["--data.corruptions", "{9: [fog]}"], "data.corruptions names task 9, but tasks run from 0 to 2"),
        (["--data.corruptions", "{1: ['fog:6']}"], "data.corruptions.1: fog's severity"),
        (["--data.corruptions", "{1: [glas_blur]}"], "did you mean 'glass_blur'"),
        (["--model.replay.at_tasks", "[5]"], "replay.at_tasks names task 5"),
        (["--model.review.optimizer", "Nope"], "model.review: optimizer"),
        (["--model.buffer.samples", -1], "PerClass: samples"),
        (["--trainer.max_epochs", 1000], "model.learning.epochs"),
        (["--optimizer", "Adam"], "model.learning.optimizer"),
        (["--data.source", "nowhere.npz"], "nowhere.npz"),
        (["--config", "cifar"], "neither a file nor a preset"),
        (["--ckpt_path", "nowhere.ckpt"], "nowhere.ckpt"),
        (["--format", 2], "later cl_replay"),
        (["--model.learning.lr"], "model.learning.lr"),
        (["--model.learning", 3], "model.learning"),
        (["--model.replay", "MLP"], "model.replay"),
        (["--model.buffer", "Reservoir"], "capacity"),
        (["--model.retrieval.samples", 3], "model.retrieval"),
        (["--seed_everything", "false"], "seed_everything"),
        (["--resume"], "resume"),
        (["--model.learning.epochs", 1, "stray"], "stray"),
    ],
)
def test_mistakes_are_refused_before_training(config, capsys, flags, named):
    assert named in refused(capsys, "fit", "--config", config, *flags)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model.learning.scheduler", "null"], {"scheduler": None}),
        (["--model.learning.backbone_lr=0.1", "--model.learning.backbone_lr=null"], {"backbone_lr": None}),
        (["--model.learning.optimizer_args", "{nesterov: null}"], {"optimizer_args": {"nesterov": None}}),
        (["--model.learning.optimizer_args.nesterov", "null"], {"optimizer_args": {"nesterov": None}}),
        (["--model.learning.optimizer", "None"], {"optimizer": "None"}),
    ],
)
def test_null_unsets_a_nested_setting_and_text_stays_text(capsys, flags, expected):
    recipe = printed_config(capsys, "--config", "cifar100-task-il", *flags)["model"]["init_args"]["learning"]
    assert {name: recipe[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("trainer:", "trainer"),
        ("seed_everything:", "seed_everything"),
        ("wandb_args:", "wandb_args"),
        ("model: {learning: }", "model.learning"),
        ("model: {review: {lr: }}", "model.review.lr"),
        ("model: {replay: {class_path: Hybrid, init_args: }}", "model.replay"),
        ("model: {readout: [{class_path: Head}], buffer: {init_args: {samples: }}}", "model.buffer.samples"),
        ("data: {corrupt_test: }", "data.corrupt_test"),
    ],
)
def test_an_empty_key_is_named(config, capsys, text, named):
    Path("empty.yaml").write_text(text)
    assert named in refused(capsys, "fit", "--config", config, "--config=empty.yaml")


class Plain(nn.Sequential):
    def __init__(
        self,
        width: int = 8,
        head: str = "",
        stem: str = "",
        pooling: Literal["Max", "max"] = "max",
        norm: Callable[[int], nn.Module] | None = None,
    ):
        super().__init__(*([norm(width)] if norm else []))


class Narrow(TinyNet):
    def __init__(self, width: int = 8):
        self.width = width


@pytest.mark.parametrize(
    ("earlier", "name", "width"),
    [
        (["--data.source=digits"], "Narrow", 8),
        (["--data.source=digits"], "Plain", 8),
        (["--config=demo"], "Narrow", 16),
        (["--config=demo"], "Plain", 8),
        (["--model.backbone.width=64"], "Narrow", 64),
    ],
)
def test_another_class_keeps_only_given_arguments_of_a_related_class(earlier, name, width):
    config = parsed(*earlier, f"--model.backbone=test_cli.{name}")
    assert config["model.init_args.backbone.init_args.width"] == width


@pytest.mark.parametrize(("flags", "width"), [([], 8), (["--model.backbone.width=32"], 32)])
def test_a_saved_configs_defaults_do_not_pass_to_another_class(flags, width):
    Path("saved.yaml").write_text(StreamCLI("fit", "", ["--data.source=digits", *flags]).config_text())
    config = parsed("--config=saved.yaml", "--model.backbone=test_cli.Narrow")
    assert config["model.init_args.backbone.init_args.width"] == width


def test_a_users_texts_arrive_as_typed_and_our_names_in_any_case():
    typed = {"head": "mlp", "stem": "Weights/Best.pt", "pooling": "Max"}
    Path("own.yaml").write_text(f"model: {{backbone: {{class_path: test_cli.Plain, init_args: {typed}}}}}")
    flags = [f"--model.backbone.{name}={value}" for name, value in typed.items()]
    for given in (["--config=own.yaml"], ["--model.backbone=test_cli.Plain", *flags]):
        assert typed.items() < parsed(*given)["model.init_args.backbone.init_args"].as_dict().items()
    ours = parsed("--model.backbone=mlp", "--model.objective=[der++, ewc]", "--model.learning.mixing=SHARE")
    model = ours["model.init_args"]
    names = [each["class_path"].rpartition(".")[2] for each in (model["backbone"], *model["objective"])]
    assert (names, model["learning.mixing"]) == (["MLP", "DERPlusPlus", "EWC"], "share")


def test_a_class_that_is_called_later_keeps_its_first_argument_open():
    flags = ["--model.backbone=test_cli.Plain", "--model.backbone.norm=torch.nn.BatchNorm1d"]
    [norm] = StreamCLI("fit", "", [*flags, "--model.backbone.norm.eps=0.5"]).build("model").backbone
    assert (norm.num_features, norm.eps) == (8, 0.5)


def test_none_is_null_under_a_wandb_agent_alone(monkeypatch):
    assert parsed("--data.standardize=None")["data.init_args.standardize"] == "none"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert parsed("--data.standardize=None")["data.init_args.standardize"] is None


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--help_all"], "--keep_samples"),
        (["--model.help", "Classifier"], "--model.freeze_backbone"),
        (["--model.replay.help", "Hybrid"], "--model.replay.max_reviews"),
        (["--model.objective.help", "DERPlusPlus"], "--model.objective.alpha"),
    ],
)
def test_help(capsys, flags, shown):
    with pytest.raises(SystemExit, match="0"):
        cli("fit", "--config", "demo", *flags)
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("command", ["fit", "test", "predict", "export", "samples"])
def test_the_short_help_fits_a_screen_and_names_only_real_flags(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "120")
    shown = []
    for flags in (["--help"], ["--help_all"], ["--model.help", "Classifier"], ["--data.help", "TaskStream"]):
        with pytest.raises(SystemExit, match="0"):
            cli(command, *flags)
        shown.append(capsys.readouterr().out)
    short, *long = (set(re.findall(r"--[\w.]+\w", text)) for text in shown)
    assert len(shown[0].splitlines()) < 40 and short - set.union(*long) == {"--help_all"}


def test_null_unsets_an_argument_of_a_class(capsys):
    config = printed_config(capsys, "--config", "cifar100-task-il", "--model.buffer.per_class", "null")
    assert config["model"]["init_args"]["buffer"]["init_args"] == {"capacity": 750, "per_class": None}


@pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs no GPU")
def test_naming_a_gpu_where_there_is_none_is_refused(config, capsys):
    assert "devices" in refused(capsys, "fit", "--config", config, "--trainer.devices", "[2]")


def test_a_misspelt_argument_is_not_blamed_on_its_class(capsys):
    line = refused(capsys, "fit", "--model.backbone.wdth=3")
    assert "wdth" in line and "ResNet18" not in line


def test_a_misspelt_key_in_a_file_is_refused(config, capsys):
    Path("typo.yaml").write_text("model:\n  learning:\n    batchsize: 8\n")
    assert "batchsize" in refused(capsys, "fit", "--config", config, "--config", "typo.yaml")


@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_a_signal_leaves_a_run_that_resumes(config, stop, code):
    long = ["fit", "--config", config, "--model.learning.epochs", 40, "--checkpoint_seconds=0"]
    # A shell makes its background jobs ignore Ctrl-C, and children inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = start_python("-m", "cl_replay", *long, "--run_dir", "run", preexec_fn=listen)
    while not Path("run/metrics.csv").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(stop)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, err.strip()) == (
        code,
        "Stopped. To carry on: cl-replay fit --ckpt_path run/last.ckpt",
    )
    assert not results("run")["complete"]
    cli("fit", "--ckpt_path", "run/last.ckpt")
    cli(*long, "--run_dir", "whole")
    assert results("run")["plans"] == results("whole")["plans"]
    assert results("run")["matrix"] == results("whole")["matrix"]


def test_under_slurm_lightnings_own_requeueing_is_off(config, monkeypatch):
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    handlers = []
    monkeypatch.setattr(
        StreamProgress, "on_train_start", lambda *_: handlers.append(signal.getsignal(signal.SIGUSR1))
    )
    cli("fit", "--config", config, "--run_dir=run")
    assert results("run")["complete"]
    assert handlers == [signal.SIG_DFL]
