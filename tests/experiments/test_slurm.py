"""Against stand-ins for Slurm's commands, or the cluster that scripts/local_slurm.sh starts, never a real one."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, cli, listed, results, wait_for

on_local_cluster = pytest.mark.skipif(
    not os.environ.get("LOCAL_SLURM_ISOLATED"), reason="run it with make test-slurm"
)
COMMANDS = {
    "sbatch": 'echo >> submitted; n=$(wc -l < submitted); cp "$1" $n.sh; echo "Submitted batch job $n"',
    "squeue": "cat queue",
    "scancel": "echo $1 >> cancelled",
    "srun": "",
}


@pytest.fixture
def stand_ins(config, monkeypatch):
    """They number the jobs from 1 and keep their scripts. The file `queue` lists the jobs that are queued."""
    Path("bin").mkdir()
    for name, text in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    Path("queue").write_text("1_0\n1_1\n2\n")
    Path("study.yaml").write_text(
        "base: tiny.yaml\nseeds: 1\nselect: {seeds: 1}\nvariants: {a: {grid: {model.learning.lr: [1e30, 0.05]}}}"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
def test_queued_runs_are_not_submitted_again_and_one_job_waits_to_choose(stand_ins):
    for _ in range(2):
        cli("sweep", "study.yaml", "--slurm")
    assert "--array=0-1" in Path("1.sh").read_text() and not Path("4.sh").exists()
    assert all("--dependency=afterany:1\n" in Path(name).read_text() for name in ("2.sh", "3.sh"))
    assert Path("cancelled").read_text() == "2\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
def test_a_job_that_diverges_fails_and_marks_its_run(stand_ins, capsys):
    cli("sweep", "study.yaml", "--slurm")
    job = pickle.loads(Path("runs/study/slurm/1_0_submitted.pkl").read_bytes())
    with pytest.raises(RuntimeError, match="exit 4"):
        job.result()
    assert [state for state, _ in listed(capsys, "study.yaml")][:2] == ["diverged", "new"]


@pytest.mark.slow
@on_local_cluster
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


@pytest.mark.slow
@on_local_cluster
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
