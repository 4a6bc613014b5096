"""Clusters, Windows, and machines with several GPUs."""

import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import BASE, LOOPBACK, OTHER, ROOT, cli, refused, results, run_python, write_sweep

from cl_replay.data.storage import memory_budget, shared_by
from cl_replay.experiments import workers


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
    with shared_by(SimpleNamespace(num_devices=2)):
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


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("visible", "given"), [(None, ["0", "1", "0"]), ("5, GPU-ab", ["5", "GPU-ab", "5"])])
def test_jobs_take_the_visible_gpus_in_turn(two_gpus, monkeypatch, visible, given):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert workers._gpus_in_turn(3) == given


@pytest.mark.parametrize("trainer", [{}, {"devices": 2}, {"devices": [1]}, {"accelerator": "cpu"}])
def test_a_run_that_names_its_devices_keeps_them(trainer):
    run = SimpleNamespace(config={"trainer": {"devices": 1, "accelerator": "auto"} | trainer})
    assert workers._takes_any_gpu(run) == (not trainer)


SPY = """
import atexit, multiprocessing, os
from pathlib import Path

LEFT_OPEN = []

def train(seed, folder, crashes):
    if crashes:
        os._exit(7)
    atexit.register(Path(f"ended-{seed}").touch)
    LEFT_OPEN.append(file := open("seen", "a"))
    shares = [os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "CL_REPLAY_MEMORY_MB")]
    print(*shares, multiprocessing.get_start_method(), file=file)
"""


@pytest.mark.slow
def test_runs_share_the_machine_end_as_programs_do_and_outlive_a_crash(two_gpus, monkeypatch, capsys):
    for name in ("OMP_NUM_THREADS", "CL_REPLAY_MEMORY_MB"):
        monkeypatch.setenv(name, "")  # So that the sweep's value is taken away afterwards.
        monkeypatch.delenv(name)
    Path("spy.py").write_text(SPY)
    Path("study.yaml").write_text(
        "function: spy.train\nseeds: 2\nvariants: {bad: {crashes: 1}, good: {crashes: 0}}"
    )
    budget = memory_budget()
    with pytest.raises(SystemExit):
        cli("sweep", "study.yaml", "--jobs=2")
    sys.modules.pop("spy")
    assert capsys.readouterr().out.count("(exit 7; see") == 2 and len(list(Path().glob("ended-*"))) == 2
    seen = [line.split() for line in Path("seen").read_text().splitlines()]
    assert "1" in {gpu for gpu, *_ in seen} <= {"0", "1"}
    shares = [os.environ["OMP_NUM_THREADS"], str(budget // 2**21), multiprocessing.get_all_start_methods()[0]]
    assert [own[1:] for own in seen] == [shares] * 2 and int(shares[0]) <= max(1, os.cpu_count() // 2)


@pytest.mark.slow
def test_a_sweep_trains_a_run_of_two_processes(config, monkeypatch):
    for name, value in {**LOOPBACK, "PYTHONPATH": str(ROOT / "tests")}.items():
        monkeypatch.setenv(name, value)
    Path("study.yaml").write_text("base: tiny.yaml\nseeds: [3]\nvariants: {a: {trainer.devices: 2}}")
    cli("sweep", "study.yaml")
    [folder] = Path("runs/study").glob("a-*")
    assert [results(folder)[key] for key in ("complete", "processes", "seed")] == [True, 2, 3]


def test_a_sweep_refuses_one_wandb_id_for_all_runs(config, capsys, monkeypatch):
    Path("study.yaml").write_text("base: tiny.yaml\nseeds: 2\nvariants: {a: }")
    assert "one W&B run" in refused(capsys, "sweep", "study.yaml", "--wandb", "--wandb_args.id=a")
    monkeypatch.setenv("WANDB_RUN_ID", "a")
    assert "unset WANDB_RUN_ID" in refused(capsys, "sweep", "study.yaml", "--wandb")
