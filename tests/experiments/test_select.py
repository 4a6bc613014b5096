"""Grids, and choosing among their points without a look at the test set."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import cli, listed, refused, results
from support_sweeps import train_in_this_process

from cl_replay.errors import UsageError
from cl_replay.experiments.grid import edges
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.sweep import Sweep


@pytest.fixture
def trained(monkeypatch):
    return train_in_this_process(monkeypatch)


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
    ],
)
def test_a_setting_and_a_grid_meet_however_the_setting_is_spelt(setting):
    def sweep(text, *flags):
        return Sweep(
            write(f"grid: {{model.learning.lr: [0.1, 0.2], model.learning.epochs: [1]}}\n{text}"), None, flags
        )

    assert list(sweep(f"variants: {{a: {{{setting}}}}}").variants) == ["a, learning.epochs=1"]
    with pytest.raises(UsageError, match=r"the condition c .* model\.learning\.lr"):
        sweep(f"variants: {{a: }}\nconditions: {{c: {{{setting}}}}}")
    for flags in (["--model.learning.lr", "0.5"], ["--model.init_args.learning.lr=0.5"]):
        with pytest.raises(UsageError, match=r"the command .* model\.learning\.lr"):
            sweep("variants: {a: }", *flags)


def test_a_variants_grid_beats_its_settings_and_the_common_grid_in_any_spelling(config, capsys):
    own = "model: {learning: {lr: 0.6}}, grid: {model.learning.lr: [0.1, 0.2]}"
    text = f"variants: {{a: {{{own}}}, b: {{grid: {{model.init_args.learning: [{{lr: 0.3}}]}}}}}}"
    cli("sweep", write(f"grid: {{model.learning.lr: [0.8, 0.9]}}\n{text}"), "--dry_run", "--seeds=0")
    assert re.findall(r" model.learning.lr=(\S+)", capsys.readouterr().out) == ["0.1", "0.2", "0.3"]


def test_a_point_that_diverges_is_marked_and_never_chosen_or_tried_again(config, trained, capsys):
    text = "select: {seeds: 1}\nvariants: {a: {model.replay: Finetune, grid: {model.learning.lr: [1e30, 0.1]}}}"
    cli("sweep", write(text), "--seeds=0")
    [choice] = find_runs([Path("runs/study")]).choices.values()
    assert (choice["chosen"], choice["tried"][0]["scores"]) == (1, None)
    assert [(folder / "diverged").exists() for folder in trained] == [True, False, False]
    assert [state for state, _ in listed(capsys, "study.yaml", "--seeds=0")] == ["diverged", "finished", "finished"]


FUNCTION = """
import sys
from cl_replay import Concurrent, ReplayLoop, Scorecard
from cl_replay.replay import Everything

def on_test(seed, folder, loss, split="test"):
    if loss < 0:
        sys.exit("error: the disk has diverged")
    loop = ReplayLoop(Concurrent(), Everything(), seed=seed)
    card = Scorecard(loop, 1, folder, evaluated_on=split, measure="loss", higher_is_better=False)
    list(loop.stages([0]))
    card.add([loss])

def held_out(seed, folder, loss, validation=0):
    on_test(seed, folder, loss, "validation" if validation else "test")

def ignoring(seed, folder, loss, validation=0):
    on_test(seed, folder, loss)

def wrap(function):
    return lambda **settings: function(**settings)

wrapped = wrap(on_test)
"""


@pytest.fixture
def tune(trained, monkeypatch, tmp_path):
    """Writes a sweep that tunes one of those functions, and gives its command."""

    def command(name, losses, select="true"):
        spec = f"function: tuned.{name}\nseeds: 1\nselect: {select}\nvariants: {{a: {{grid: {{loss: {losses}}}}}}}"
        Path("study.yaml").write_text(spec)
        return "sweep", "study.yaml"

    Path("tuned.py").write_text(FUNCTION)
    monkeypatch.syspath_prepend(tmp_path)
    yield command
    sys.modules.pop("tuned", None)


def test_a_function_is_tuned_on_its_test_data_only_on_request(tune, trained, capsys):
    assert "validation" in refused(capsys, *tune("on_test", "[2, 1]")) and not Path("runs").exists()
    cli(*tune("on_test", "[2, 1]", "{validation: 0}"))
    [choice] = find_runs([Path("runs/study")]).choices.values()
    assert (choice["chosen"], choice["evaluated_on"], results(trained[-1])["loss"]) == (1, "test", 1)
    assert "evaluated_on" in refused(capsys, *tune("ignoring", "[2, 1]"))


def test_only_divergence_puts_a_point_out_and_no_report_shows_an_outdated_choice(tune, trained, capsys):
    cli(*tune("held_out", "[.nan, 3, 2]"))
    assert find_runs([Path("runs/study")]).choices["", "a"]["chosen"] == 2
    trained.clear()
    assert "loss=-1 / seed 1000" in refused(capsys, *tune("held_out", "[.nan, 3, 2, -1]"))
    assert len(trained) == 2 and "found no runs" in refused(capsys, "report", "runs/study")


def test_a_function_whose_code_cannot_be_compared_is_refused(tune, capsys):
    assert "function cannot be compared" in refused(capsys, *tune("wrapped", "[1]", "{validation: 0}"))


def test_edges():
    grid = {"a": [0.3, 0.1, 0.2], "b": [0, 1, 2], "c": [True, False], "d": [5], "e": [None, 1, 2]}
    assert edges(grid, {"a": 0.2, "b": 0, "c": True, "d": 5, "e": None}) == {}
    assert edges(grid, {"a": 0.1, "b": 2, "c": False, "d": 5, "e": 1}) == {
        "a": "lowest",
        "b": "highest",
        "e": "lowest",
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("grid: {model.learning.lr: 0.1}", "grid must be"),
        ("grid: {model.learning.lr: [0.1, 0.1]}", "each value once"),
        ("set: {model.learning.lr: [0.1, 0.2]}", "model.learning.lr"),
        ("set: {model.backbone: MLP}\ngrid: {model.backbone.hidden: [32, 64]}", "model.backbone.hidden"),
        ("grid: {model.learning.rate: [0.1, 0.2]}", "rate"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: {seeds: [1, 7]}", "select.seeds"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: accuracy", "select.metric"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: true\nset: {data.validation: 0.2}", "select.validation"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: fwt\nset: {data.scenario: class}", "'fwt' is unknown"),
        ("grid: {model.learning.lr: [0.1, 0.2]}\nselect: stability_gap", "'stability_gap' is unknown"),
        (
            "grid: {data.augment: [true]}\nconditions: {b: {data.augment: false}}",
            "the condition b",
        ),
        ("select: true", "needs a grid"),
        ("grid: {model.learning.lr: [0.1, 0.3], model.learning: [{lr: 0.2}]}", "the same run"),
        ("grid: {model.learning.lr: [0.1]}\nselect:", "select must be"),
        ("grid: {model.learning.lr: [0.1]}\nselect: {validation: 1.0}", "select.validation"),
        (f"grid: {{a: {list(range(40))}, b: {list(range(40))}}}", "the limit is 1,000"),
    ],
)
def test_mistakes_are_refused_before_any_run(config, capsys, text, named):
    assert named in refused(capsys, "sweep", write(f"variants: {{a: }}\n{text}"))
    assert not Path("runs").exists()
