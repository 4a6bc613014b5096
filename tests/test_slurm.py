"""Runs only beside the cluster that scripts/local_slurm.sh starts, never on a real one."""

import os
import subprocess
from pathlib import Path

import pytest
from support import ROOT, cli, results, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("LOCAL_SLURM_ISOLATED"), reason="run it with make test-slurm"),
]


def test_a_preempted_job_requeues_and_resumes(config, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("study.yaml").write_text(
        "base: tiny.yaml\nseeds: 1\nslurm: {cpus_per_task: 2}\nvariants: {hybrid: {model.learning.epochs: 200}}"
    )
    cli("sweep", "study.yaml", "--slurm")
    cli("sweep", "study.yaml", "--slurm")
    assert "Submitted 0 runs; 1 were in the queue already" in capsys.readouterr().out
    [folder] = Path("runs/study").glob("hybrid-*")
    wait_for(lambda: (folder / "results.json").exists() and results(folder)["matrix"])

    subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=2", "true"], check=True, timeout=120)
    assert not results(folder)["complete"]
    # Slurm holds a requeued job for two minutes.
    subprocess.run(
        ["scontrol", "update", f"JobId={(folder / 'slurm-job').read_text()}", "StartTime=now"], check=True
    )
    wait_for(lambda: results(folder)["complete"], 300)

    log = (folder / "output.log").read_text()
    assert log.count("Task 0:") == 1
    assert any("DUE TO PREEMPTION" in path.read_text() for path in Path("runs/study/slurm").glob("*.err"))
    cli("fit", "--config", config, "--model.learning.epochs=200", "--run_dir=whole")
    for key in ("matrix", "plans", "samples_trained"):
        assert results(folder)[key] == results("whole")[key]


def test_one_command_tunes_chooses_and_runs_the_chosen(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("study.yaml").write_text(
        "base: tiny.yaml\nseeds: 1\nselect: {seeds: 1}\nvariants: {a: {grid: {model.learning.lr: [1e-9, 0.05]}}}"
    )
    cli("sweep", "study.yaml", "--slurm")
    wait_for(
        lambda: any(results(x.parent)["complete"] for x in Path("runs/study").glob("a-*/results.json")), 300, 1
    )
    [folder] = Path("runs/study").glob("a-*")
    assert "lr: 0.05" in (folder / "config.yaml").read_text() and results(folder)["evaluated_on"] == "test"
