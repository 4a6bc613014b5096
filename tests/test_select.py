"""Grids, and choosing among their points without a look at the test set."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import cli, listed, refused, results

from cl_replay.errors import UsageError
from cl_replay.experiments.grid import Grid
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.sweep import Sweep
from cl_replay.experiments.workers import Worker
from cl_replay.files import write_text


@pytest.fixture
def trained(monkeypatch):
    """Runs train in this process. The list holds their folders."""
    folders = []

    def train(worker, run, *flags):
        folders.append(run.folder)
        Path("job.yaml").write_text(yaml.safe_dump(run.config))
        cli("fit", "--config=job.yaml", f"--run_dir={run.folder}", *flags)

    monkeypatch.setattr(Worker, "train", train)
    return folders


def write(text):
    Path("study.yaml").write_text(f"base: tiny.yaml\nseeds: 2\n{text}")
    return "study.yaml"


@pytest.mark.slow
def test_select_takes_what_is_best_on_validation_and_not_on_test(config, npz, trained, capsys):
    # Each task's two classes change places in the test set, so that there a network does best by learning nothing.
    arrays = dict(np.load(npz))
    np.savez("swapped.npz", **{**arrays, "y_test": arrays["y_test"] ^ 1})
    text = """
set: {data.source: swapped.npz, data.class_order: [0, 1, 2, 3, 4, 5], model.replay: Concurrent}
variants:
  tuned:
    grid: {model.learning.lr: [1e-9, 0.05]}
"""
    cli("sweep", write(text), "--output=on-test")
    on_test = {
        (record.variant, record.seed): record.results["acc"] for record in find_runs([Path("on-test")]).records
    }
    assert all(
        on_test["tuned, learning.lr=1e-09", seed] > on_test["tuned, learning.lr=0.05", seed] + 0.1
        for seed in (0, 1)
    )

    trained.clear()
    cli("sweep", write(f"{text}select: {{validation: 0.25}}"))
    out, runs = capsys.readouterr().out, [results(folder) for folder in trained]
    assert [(run["evaluated_on"], run["seed"]) for run in runs] == [
        *(("validation", seed) for seed in (1000, 1000, 1001, 1001)),
        *(("test", seed) for seed in (0, 1)),
    ]
    assert [run["acc"] for run in runs[4:]] == [on_test["tuned, learning.lr=0.05", seed] for seed in (0, 1)]
    [choice] = json.loads(Path("runs/study/selection.json").read_text())["choices"]
    assert (choice["chosen"], choice["tried"][1]["scores"]) == (1, [runs[1]["acc"], runs[3]["acc"]])
    assert "The chosen model.learning.lr, 0.05, is the highest tried" in out
    assert [line.split()[1] for line in out.splitlines() if line.endswith("yes")] == ["learning.lr=0.05"]
    assert [record.variant for record in find_runs([Path("runs")]).records] == ["tuned"] * 2

    # A wider grid trains only what is new.
    trained.clear()
    cli("sweep", write(f"{text.replace('1e-9', '1e-9, 1e-8')}select: {{validation: 0.25}}"))
    assert [folder.name.partition("-seed")[0] for folder in trained] == ["tuned-learning.lr-1e-08"] * 2


def test_for_errors_the_lowest_wins(trained):
    Path("study.yaml").write_text(
        "base: linear\nseeds: 1\nselect: true\nvariants: {a: {grid: {data.noise: [3.0, 0.0, 1.0]}}}"
    )
    cli("sweep", "study.yaml")
    [choice] = json.loads(Path("runs/study/selection.json").read_text())["choices"]
    assert (choice["metric"], choice["chosen"], choice["edges"]) == ("generalization", 1, {})


def test_a_grid_with_no_effect_is_pointed_out(config, trained, capsys):
    variants = "variants: {a: {model.replay: Concurrent, grid: {model.review.lr: [0.1, 0.2]}}}"
    cli("sweep", write(f"select: {{seeds: 1}}\n{variants}"), "--seeds=0")
    assert "a: Every point scored the same" in (out := capsys.readouterr().out) and "lowest tried" not in out


def test_a_variants_own_settings_beat_the_common_grid(config, capsys):
    text = "grid: {model.learning.lr: [0.1, 0.2]}\nvariants:\n  a:\n  b: {model.learning.lr: 0.3}\n"
    text += "  c: {model.replay: Joint, grid: {model.learning.lr: [0.4], model.learning.epochs: [1, 3]}}"
    names = [
        name.partition("-seed")[0].replace("learning.", "") for _, name in listed(capsys, write(text), "--seeds=0")
    ]
    assert names == ["a-lr-0.1", "a-lr-0.2", "b", "c-lr-0.4-epochs-1", "c-lr-0.4-epochs-3"]


@pytest.mark.parametrize(
    "setting",
    [
        "model.learning: {lr: 0.5}",
        "model: {learning: {lr: 0.5}}",
        "model.init_args.learning.lr: 0.5",
        "model: {init_args: {learning: {lr: 0.5}}}",
        """model.learning: '{"lr": 0.5}'""",
    ],
)
def test_a_setting_and_a_grid_meet_however_the_setting_is_spelt(setting):
    def sweep(text):
        return Sweep(write(f"grid: {{model.learning.lr: [0.1, 0.2], model.learning.epochs: [1]}}\n{text}"))

    assert sweep(f"variants: {{a: {{{setting}}}}}").grids["a"].values == {"model.learning.epochs": [1]}
    with pytest.raises(UsageError, match=r"the condition c and the grid of a set model\.learning\.lr"):
        sweep(f"variants: {{a: }}\nconditions: {{c: {{{setting}}}}}")
    [(flag, value)] = yaml.safe_load(setting).items()
    for flags in ([f"--{flag}", str(value)], [f"--{flag}={value}"]):
        with pytest.raises(UsageError, match="the command and the grid"):
            sweep("variants: {a: }").runs(Path(), None, flags)


def test_a_variants_grid_beats_its_settings_and_the_common_grid_in_any_spelling(config, capsys):
    own = "model.learning.lr: 0.5, model: {learning: {lr: 0.6}}, grid: {model.learning.lr: [0.1, 0.2]}"
    text = f"variants: {{a: {{{own}}}, b: {{grid: {{model.init_args.learning: [{{lr: 0.3}}]}}}}}}"
    cli("sweep", write(f"grid: {{model.learning.lr: [0.8, 0.9]}}\n{text}"), "--dry_run", "--seeds=0")
    assert re.findall(r" model.learning.lr=(\S+)", capsys.readouterr().out) == ["0.1", "0.2", "0.3"]


@pytest.mark.parametrize(
    ("log", "is_chosen"),
    [
        ("error: the readout Head gave NaN as a score, so training has diverged\nwandb: Find logs here", True),
        ("error: cannot write runs/diverged/last.ckpt: No space left on device", False),
    ],
)
def test_only_divergence_puts_a_point_out_and_a_report_says_when_a_choice_is_old(
    config, trained, monkeypatch, capsys, log, is_chosen
):
    def train(worker, run, *flags, train=Worker.train):
        if run.config["model"]["init_args"]["learning"]["lr"] < 1:
            return train(worker, run, *flags)
        write_text(run.folder / "output.log", log)
        return 2

    monkeypatch.setattr(Worker, "train", train)
    text = "select: {seeds: 1}\nvariants: {a: {model.replay: Finetune, grid: {model.learning.lr: [0.1]}}}"
    cli("sweep", write(text), "--seeds=0")
    with nullcontext() if is_chosen else pytest.raises(SystemExit):
        cli("sweep", write(text.replace("0.1", "9, 0.1")), "--seeds=0")
    found = find_runs([Path("runs/study")])
    assert found.choices[0]["chosen"] == int(is_chosen)
    assert ("earlier choice" in str(found.problems)) != is_chosen


def test_edges():
    grid = Grid({"a": [0.3, 0.1, 0.2], "b": [0, 1, 2], "c": [True, False], "d": [5], "e": [None, 1, 2]})
    assert grid.edges({"a": 0.2, "b": 0, "c": True, "d": 5, "e": None}) == {}
    assert grid.edges({"a": 0.1, "b": 2, "c": False, "d": 5, "e": 1}) == {
        "a": "lowest",
        "b": "highest",
        "e": "lowest",
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("grid: {model.learning.lr: 0.1}", "must list the values"),
        ("grid: {model.learning.lr: [0.1, 0.1]}", "a value twice"),
        ("set: {model.learning.lr: [0.1, 0.2]}", "list them under `grid`"),
        ("set: {model.backbone: MLP}\ngrid: {model.backbone.hidden: [32, 64]}", "a list of lists"),
        ("grid: {model.learning.rate: [0.1, 0.2]}", "rate"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: {seeds: [1, 7]}", "must not be reported too"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: accuracy", "select.metric"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: true\nset: {data.validation: 0.2}", "select.validation"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: fwt\nset: {data.scenario: class}", "domain scenario"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: stability_gap", "needs model.evaluate_every"),
        (
            "grid: {data.augment: [true]}\nconditions: {b: {data.augment: false}}",
            "both the condition b and the grid",
        ),
        ("select: true", "needs a grid"),
        ("grid: {model.learning.lr: [0.1], model.learning: [{lr: 0.2, epochs: 1}]}", "model.learning.lr twice"),
        (f"grid: {{a: {list(range(40))}, b: {list(range(40))}}}", "the limit is 1,000"),
    ],
)
def test_mistakes_are_refused_before_any_run(config, capsys, text, named):
    assert named in refused(capsys, "sweep", write(f"variants: {{a: }}\n{text}"))
    assert not Path("runs").exists()
