import json
import os
import re
import signal
from pathlib import Path

import pytest
from support import ROOT, cli, listed, read_records, refused, results, start_python, table, wait_for, write_sweep

from cl_replay.common.files import write_text
from cl_replay.common.presets import preset_names
from cl_replay.experiments.runs import state_of
from cl_replay.experiments.sweep import SWEEPS, Sweep


@pytest.fixture
def sweep(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("CL_REPLAY_MEMORY_MB", "500")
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
@pytest.mark.counts_flops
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
def test_sigterm_stops_a_sweep_and_its_runs(sweep):
    process = start_python("-m", "cl_replay", "sweep", sweep, "--seeds=0", "--model.learning.epochs=99999")
    try:
        wait_for(lambda: list(Path("runs").glob("*/*/last.ckpt")))
    finally:
        process.terminate()
    process.communicate(timeout=60)
    [log] = Path("runs").glob("*/*/output.log")
    assert process.returncode == 143 and "--ckpt_path" in log.read_text()


@pytest.mark.slow
def test_one_failure_does_not_stop_the_rest(sweep, capsys):
    Path(sweep).write_text(
        "base: tiny.yaml\nseeds: 1\nvariants:\n  bad: {data.num_tasks: 7}\n  good: {wandb: true}"
    )
    with pytest.raises(SystemExit, match="1 of 2 runs did not finish"):
        cli("sweep", sweep, "--jobs=2")
    out = capsys.readouterr().out
    assert re.search("bad / seed 0: FAILED: error: .*num_tasks", out)
    assert "Note: bad, seed 0: Missing." in out
    assert [state for state, _ in listed(capsys, sweep)] == ["new", "finished"]
    [log] = Path("runs").glob("*/good*/wandb/offline*/*.wandb")
    assert [record.run.run_group for record in read_records(log) if record.HasField("run")] == ["good"]


def test_a_changed_setting_is_a_new_run_and_a_cosmetic_one_is_not(sweep, capsys):
    before = listed(capsys, sweep)
    assert len(set(before)) == 4
    assert not Path("runs").exists()
    assert not set(listed(capsys, sweep, "--model.review.lr", "0.002")) & set(before)
    Path("runs/study", before[1][1]).mkdir(parents=True)
    Path(sweep).write_text(Path(sweep).read_text().replace("hybrid", "renamed"))
    cosmetic = "--wandb", "--trainer.enable_progress_bar=false", "--model.review.lr=0.001"
    assert listed(capsys, sweep, *cosmetic)[:2] == before[:2]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("demo", "cifar100-5x5") else pytest.param(name, marks=pytest.mark.slow)
        for name in preset_names(SWEEPS)
        if not Sweep(name).grids
    ],
)
def test_shipped_sweeps_resolve(name, capsys):
    Path("rows.csv").touch()
    spec, flags = Sweep(name), ["--data.source=rows.csv"] if name.startswith("banking77") else []
    assert len(set(listed(capsys, name, "--seeds", 0, *flags))) == len(spec.variants) * len(spec.conditions)


@pytest.mark.parametrize(
    ("file", "flag", "count"),
    [
        ("docs/examples/bikes.yaml", "--csv=hour.csv", 3 * 3),
        pytest.param("studies/language/german.yaml", "--texts=.", 5 * 4 + 2 * 3, marks=pytest.mark.slow),
        pytest.param("studies/language/domains.yaml", "--texts=.", 3 * 4 + 3 * 16, marks=pytest.mark.slow),
    ],
)
def test_shipped_sweeps_of_functions_resolve(file, flag, count, capsys):
    assert [state for state, _ in listed(capsys, ROOT / file, flag)].count("new") == count


def test_empty_keys_are_left_out_and_a_dry_run_shows_no_unset_setting(config, capsys):
    empty = "baseline:\nformat:\nset:\ngrid:\nconditions:\nslurm:\n"
    Path("a.yaml").write_text(f"base: tiny.yaml\nseeds: 1\n{empty}variants: {{a: , b: {{model.init: xavier}}}}")
    cli("sweep", "a.yaml", "--dry_run")
    out = capsys.readouterr().out
    assert "model.init=xavier" in out and "None" not in out


def test_a_sweep_stays_out_of_a_single_runs_folder(sweep, capsys):
    write_text(Path("runs/study/results.json"), "{}")
    assert "holds a single run" in refused(capsys, "sweep", sweep)


@pytest.mark.slow
def test_the_linear_map_resolves(capsys):
    assert [state for state, _ in listed(capsys, "linear-mnist", "--seeds", 0)].count("new") == 6 * (5 + 5 * 2)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("seeds:", "seed:", "did you mean 'seeds'"),
        ("[3, 4]", "[3, 3]", "seeds must differ"),
        ("[3, 4]", "0-4", "seeds must be"),
        ("hybrid:", "concurrent:", "'concurrent' comes again in line 7"),
        ("hybrid:", "hybrid: Hybrid", "variants must be"),
        ("model.replay:", "model.reply:", "variant concurrent"),
        ("epochs: 25", "epochs: 0", "epochs must be above 0"),
        ("model.replay: Concurrent", "seed_everything: 1", "sets seed_everything itself"),
        ("set: {", "set: {data.source: nowhere.npz, ", "data.source"),
        ("set: {", "set: {trainer.fast_dev_run: true, ", "fast_dev_run"),
        ("[3, 4]", "100001", "seeds must be"),
        ("seeds:", "format: 2\nseeds:", "format"),
        ("seeds:", "baseline: nope\nseeds:", "baseline"),
    ],
)
def test_mistakes_are_refused_before_any_run(sweep, capsys, old, new, named):
    Path(sweep).write_text(Path(sweep).read_text().replace(old, new))
    assert named in refused(capsys, "sweep", sweep)
    assert not Path("runs").exists()


def test_a_report_on_a_sweep_leaves_out_the_runs_of_earlier_settings(capsys):
    write_sweep({"base": [0.5], "old": [0.9]})
    manifest = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps(manifest | {"runs": manifest["runs"][:1]}))
    assert [float(row["mean"]) for row in table(capsys, "sweep") if row["metric"] == "acc"] == [0.5]


@pytest.mark.slow
def test_the_demo_ends_with_a_table_and_a_page(capsys):
    cli("demo")
    out = capsys.readouterr().out
    assert out.endswith(f"Saved {Path('runs/digits/report.html')}\n") and "balanced review" in out
    assert 'alt="acc-differences"' in Path("runs/digits/report.html").read_text("utf-8")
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
