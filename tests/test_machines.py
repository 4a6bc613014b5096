"""Clusters, Windows, and machines with several GPUs."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support import BASE, OTHER, ROOT, cli, refused, results, run_python, write_sweep

from cl_replay.data.storage import memory_budget, shared_by
from cl_replay.experiments.workers import MAY_FORK, local_workers


@pytest.mark.slow
def test_a_home_that_cannot_be_written_and_slurms_tasks_do_not_stop_a_run(config):
    Path("file").touch()  # Not even root can make a folder in a file.
    env = {"HOME": str(Path("file/home").absolute()), "SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job"}
    script = (
        "from cl_replay.data.benchmarks import import_avalanche as i; i(); import cl_replay.cli.main as m; m.main()"
    )
    out, _ = run_python("-c", script, "fit", "--config", config, "--run_dir=run", env=env)
    assert "Device: cpu (1 thread)" in out
    assert [results("run")[key] for key in ("complete", "device_name", "processes")] == [True, "cpu (1 thread)", 1]


def test_slurms_tasks_that_do_not_fit_ddp_are_refused(config, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert "ntasks" in refused(capsys, "fit", "--config", config, "--trainer.devices=2")


def test_the_processes_of_a_job_divide_its_memory(monkeypatch):
    monkeypatch.delenv("CL_REPLAY_MEMORY_MB", raising=False)
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory_budget() == 100 * 2**20
    with shared_by(2):
        assert memory_budget() == 50 * 2**20


@pytest.mark.slow
def test_a_redirected_report_and_sweep_work_as_on_windows():
    write_sweep({"base": BASE, "other": OTHER})
    script = (
        "import sys, filelock, subprocess, psutil; sys.modules['fcntl'] = None; "
        "from cl_replay.cli.main import main; main(['report', 'sweep']); main(['sweep', '--help'])"
    )
    out, _ = run_python("-c", script, env={"PYTHONIOENCODING": "cp1252"}, encoding="utf-8")
    assert "Δ ACC" in out and "--jobs" in out


@pytest.mark.parametrize(("visible", "given"), [(None, ["0", "1", "0"]), ("5, GPU-ab", ["5", "GPU-ab", "5"])])
def test_workers_take_the_visible_gpus_in_turn(monkeypatch, visible, given):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [worker.gpu for worker in local_workers(3)] == given


SPY = """
import os
from lightning import Callback

LEFT_OPEN = []

class Spy(Callback):
    def __init__(self, crashes: bool):
        self.crashes = crashes

    def on_fit_start(self, trainer, module):
        LEFT_OPEN.append(file := open("seen", "a"))
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), os.getppid(), file=file, flush=self.crashes)
        if self.crashes:
            os._exit(7)
"""


@pytest.mark.skipif(not MAY_FORK, reason="only on Linux do runs come from one process")
@pytest.mark.slow
def test_a_worker_starts_once_keeps_to_its_gpu_and_outlives_a_crash(config, monkeypatch, capsys, tmp_path):
    Path("spy.py").write_text(SPY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests"), str(tmp_path)]))
    monkeypatch.setattr("cl_replay.experiments.workers.visible_gpus", lambda: ["3", "4"])
    monkeypatch.setattr("cl_replay.cli.sweep.local_workers", lambda jobs: local_workers(2)[1:])
    spy = "{{trainer.callbacks: [{{class_path: spy.Spy, init_args: {{crashes: {}}}}}]}}".format
    variants = f"bad: {spy('true')}, good: {spy('false')}, plain: {{model.backbone: MLP}}"
    variants += ", mean: {model.backbone: MLP, model.readout: NearestMean}"
    Path("study.yaml").write_text(f"base: tiny.yaml\nseeds: 1\nvariants: {{{variants}}}")
    with pytest.raises(SystemExit, match="1 of 4 runs did not finish"):
        cli("sweep", "study.yaml")
    sys.modules.pop("spy")
    assert "(exit 7; see" in capsys.readouterr().out
    gpus, runs, parents = map(set, zip(*map(str.split, Path("seen").read_text().splitlines()), strict=True))
    assert (gpus, len(runs), len(parents)) == ({"4"}, 2, 1)


def test_a_sweep_refuses_one_wandb_id_for_all_runs(config, capsys, monkeypatch):
    Path("study.yaml").write_text("base: tiny.yaml\nseeds: 2\nvariants: {a: }")
    assert "one W&B run" in refused(capsys, "sweep", "study.yaml", "--wandb", "--wandb_args.id=a")
    monkeypatch.setenv("WANDB_RUN_ID", "a")
    assert "unset WANDB_RUN_ID" in refused(capsys, "sweep", "study.yaml", "--wandb")
