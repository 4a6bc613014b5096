import json
import os
import signal
from pathlib import Path

import pytest
from support import ROOT, cli, listed, read_records, refused, results, start_python, table, wait_for

from cl_replay.experiments.runs import state_of
from cl_replay.experiments.sweep import SWEEPS, Sweep
from cl_replay.presets import preset_names


@pytest.fixture
def sweep(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("study.yaml").write_text("""
base: tiny.yaml
set: {model.learning.epochs: 25, model.learning.lr: 2e-4}
seeds: [3, 4]
variants:
  concurrent: {model.replay: Concurrent}
  hybrid:
""")
    return "study.yaml"


@pytest.mark.slow
def test_a_killed_sweep_gives_the_table_of_an_unbroken_one(sweep, capsys):
    process = start_python("-m", "cl_replay", "sweep", sweep, "--jobs=2", start_new_session=True)
    try:
        wait_for(
            lambda: {state_of(folder) for folder in Path("runs").glob("*/*seed*")} >= {"finished", "unfinished"}
        )
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    states = listed(capsys, sweep)
    assert {"finished", "unfinished"} <= {state for state, _ in states}
    logs = {
        p: p.read_bytes()
        for state, name in states
        if state == "finished"
        for p in Path("runs/study", name).iterdir()
    }
    cli("sweep", sweep, "--jobs=2")
    assert all(path.read_bytes() == content for path, content in logs.items())

    for seed in (3, 4):
        for strategy in ("Concurrent", "Hybrid"):
            flags = ["--model.learning.epochs=25", "--model.learning.lr=2e-4", f"--model.replay={strategy}"]
            cli(
                "fit",
                "--config=tiny.yaml",
                *flags,
                f"--seed_everything={seed}",
                f"--run_dir=whole/{strategy}{seed}",
            )
    whole = [{key: value.lower() for key, value in row.items()} for row in table(capsys, "whole")]
    assert table(capsys, "runs/study") == whole
    assert float(whole[0]["deviation"]) > 0

    first, second = (results(Path("runs/study", name)) for _, name in states[:2])
    assert (first["class_order"], first["matrix"][0]) == (second["class_order"], second["matrix"][0])


@pytest.mark.slow
def test_one_failure_does_not_stop_the_rest(sweep, capsys):
    Path(sweep).write_text(
        "base: tiny.yaml\nseeds: 1\nvariants:\n  bad: {data.source: nowhere.npz}\n  good: {wandb: true}"
    )
    with pytest.raises(SystemExit, match="1 of 2 runs did not finish"):
        cli("sweep", sweep, "--jobs=2")
    out = capsys.readouterr().out
    assert "bad / seed 0: FAILED: error: data.source: 'nowhere.npz'" in out
    assert "Note: bad, seed 0: Missing." in out
    assert [state for state, _ in listed(capsys, sweep)] == ["new", "finished"]
    [log] = Path("runs").glob("*/good*/wandb/offline*/*.wandb")
    assert [record.run.run_group for record in read_records(log) if record.HasField("run")] == ["good"]


def test_a_changed_setting_is_a_new_run_and_a_cosmetic_one_is_not(sweep, capsys):
    before = listed(capsys, sweep)
    assert len(set(before)) == 4
    assert not Path("runs").exists()
    assert (
        listed(capsys, sweep, "--wandb", "--trainer.enable_progress_bar=false", "--model.review.lr=0.001") == before
    )
    assert not set(listed(capsys, sweep, "--model.review.lr", "0.002")) & set(before)
    assert not set(listed(capsys, sweep, "--trainer.precision=bf16-mixed")) & set(before)
    Path("runs/study", before[1][1]).mkdir(parents=True)
    Path(sweep).write_text(Path(sweep).read_text().replace("hybrid", "renamed"))
    assert listed(capsys, sweep)[1] == before[1]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("demo", "cifar100-5x5", "pycil", "table1") else pytest.param(name, marks=pytest.mark.slow)
        for name in preset_names(SWEEPS)
        if not Sweep(name).select
    ],
)
def test_shipped_sweeps_resolve(name, capsys):
    spec = Sweep(name)
    points = sum(len(grid.points()) for grid in spec.grids.values())
    flags = ["--data.source=rows.csv"] * name.startswith("banking77")
    assert len(set(listed(capsys, name, "--seeds", 0, *flags))) == points * len(spec.conditions)


def test_empty_keys_are_left_out_and_a_dry_run_shows_no_unset_setting(config, capsys):
    empty = "baseline:\nformat:\nset:\ngrid:\nconditions:\nslurm:\n"
    Path("a.yaml").write_text(f"base: tiny.yaml\nseeds: 1\n{empty}variants: {{a: , b: {{model.init: xavier}}}}")
    cli("sweep", "a.yaml", "--dry_run")
    out = capsys.readouterr().out
    assert "model.init=xavier" in out and "None" not in out


def test_a_sweep_stays_out_of_a_single_runs_folder(sweep, config, capsys):
    cli("fit", "--config", config, "--run_dir=runs/study")
    assert "holds a single run" in refused(capsys, "sweep", sweep)


@pytest.mark.slow
def test_the_linear_map_resolves(capsys):
    assert [state for state, _ in listed(capsys, "linear-mnist", "--seeds", 0)].count("new") == 6 * (5 + 5 * 2)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("seeds:", "seed:", "did you mean 'seeds'"),
        ("[3, 4]", "[3, 3]", "named twice"),
        ("[3, 4]", "0-4", "seeds must be a list"),
        ("hybrid:", "concurrent:", "'concurrent' comes again in line 7"),
        ("hybrid:", "hybrid: Hybrid", "variants.hybrid must hold"),
        ("model.replay:", "model.reply:", "variant concurrent"),
        ("epochs: 25", "epochs: 0", "epochs must be above 0"),
        ("model.replay: Concurrent", "seed_everything: 1", "sets seed_everything itself"),
        ("seeds:", "baseline: nope\nseeds:", "baseline"),
    ],
)
def test_mistakes_are_refused_before_any_run(sweep, capsys, old, new, named):
    Path(sweep).write_text(Path(sweep).read_text().replace(old, new))
    assert named in refused(capsys, "sweep", sweep)
    assert not Path("runs").exists()


def test_a_report_on_a_sweep_leaves_out_the_runs_of_earlier_settings(sweep, capsys):
    cli("fit", "--config=tiny.yaml", "--run_dir=study/old")
    cli("fit", "--config=tiny.yaml", "--run_dir=study/new", "--model.learning.epochs=1")
    runs = [{"condition": "", "variant": "only", "seed": 0, "folder": "new"}]
    Path("study/sweep.json").write_text(json.dumps({"format": 1, "baseline": "only", "runs": runs}))
    [row] = [row for row in table(capsys, "study") if row["metric"] == "samples_trained"]
    assert float(row["mean"]) == results("study/new")["samples_trained"]


@pytest.mark.slow
def test_the_demo_ends_with_a_table_and_a_page(capsys):
    cli("demo")
    out = capsys.readouterr().out
    assert out.endswith(f"Saved {Path('runs/digits/report.html')}\n") and "balanced review" in out
    assert "Paired differences" in Path("runs/digits/report.html").read_text("utf-8")
    acc = {row["variant"]: float(row["mean"]) for row in table(capsys, "runs/digits") if row["metric"] == "acc"}
    assert acc["no replay"] + 0.1 < acc["concurrent"] < acc["nearest mean"]


def test_names_stay_as_typed(tmp_path):
    path = tmp_path / "names.yaml"
    path.write_text(
        "seeds: 1\nbaseline: no\nconditions: {<<: {on: }, off: }\n"
        "variants: {0.1: , 0.10: , 1: , yes: , no: {data.augment: no}, null: , 010: }"
    )
    sweep = Sweep(str(path))
    assert list(sweep.variants) == ["0.1", "0.10", "1", "yes", "no", "null", "010"]
    assert (list(sweep.conditions), sweep.baseline) == (["on", "off"], "no")
    assert sweep.variants["no"] == {"data.augment": False}
