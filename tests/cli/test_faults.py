"""One clear line, an exit code above 0, and nothing lost."""

import multiprocessing
import random
import resource
import time
import urllib.error
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import Bomb, cli, printed_config, refused, results, run_python, same_weights, wait_for

from cl_replay.checkpoints.run_state import read_checkpoint
from cl_replay.cli.main import main


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


@pytest.fixture
def stopped(config):
    cli("fit", "--config", config, "--run_dir=run", "--trainer.max_steps=6")
    return ["fit", "--ckpt_path=run/last.ckpt", "--trainer.max_steps=-1"]


def test_bad_checkpoints(stopped, config, capsys):
    good = Path("run/last.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(good[: len(good) // 2])
    flipped = bytearray(good)
    flipped[
        good.index(read_checkpoint("run/last.ckpt")["state_dict"]["network.heads.weight"].numpy().tobytes())
    ] ^= 1
    Path("flipped.ckpt").write_bytes(flipped)
    Path("empty.ckpt").touch()
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({"cl_replay": Bomb()}, "code.ckpt")
    torch.save({"cl_replay": {"format": 99}}, "future.ckpt")
    causes = {"cut": "is truncated", "flipped": "is damaged", "empty": "is truncated", "future": "has format 99"}
    for name in (*causes, "foreign", "code"):
        for command in (["fit"], ["fit", "--config", config], ["test"], ["predict"]):
            line = refused(capsys, *command, f"--ckpt_path={name}.ckpt")
            assert f"{name}.ckpt {causes.get(name, 'is not a cl_replay checkpoint')}" in line
    assert not Path("unpickled").exists() and not Path("runs").exists()


def test_a_checkpoint_of_the_other_module(stopped, capsys):
    assert "model was" in refused(capsys, "fit", "--config=linear", "--ckpt_path=run/last.ckpt")


def test_a_disk_that_takes_no_more(stopped, config, capsys):
    before, limits = Path("run/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        line = refused(capsys, *stopped)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line == "error: cannot write run/last.ckpt: File too large"
    assert Path("run/last.ckpt").read_bytes() == before
    cli(*stopped)
    assert results("run")["complete"]


def test_a_failed_download(capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("urllib.request.urlopen", fail)
    for source in ("mnist", "CIFAR-100"):
        line = refused(capsys, "fit", "--data.source", source)
        assert "no route" in line and "CL_REPLAY_DATA" in line
    assert not Path("runs").exists()


def test_a_loss_that_turns_nan(config, capsys):
    line = refused(capsys, "fit", "--config", config, "--run_dir=run", "--model.review.lr=1e30")
    assert "diverged (NaN or infinity) in task 1, stage 2, epoch 1: lower model.review.lr" in line
    assert all(value.isfinite().all() for value in read_checkpoint("run/last.ckpt")["state_dict"].values())
    assert (results("run")["complete"], len(results("run")["matrix"])) == (False, 1)


def test_two_processes_in_one_folder(stopped, capsys):
    before = contents("run")
    with FileLock("run/.lock"):
        assert refused(capsys, *stopped) == "error: another process is training in run"
    assert contents("run") == before


@pytest.mark.slow
def test_twenty_kills_end_in_the_unbroken_runs_matrix(config):
    # Forked from a process that has done the imports, so that each start is quick.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["cl_replay.cli.fit", "avalanche"])
    start = [
        "fit",
        f"--config={config}",
        "--model.backbone=MLP",
        "--model.backbone.dropout=0.1",
        "--data.augment=true",
    ]
    start += ["--model.learning.epochs=30", "--model.review.epochs=60", "--model.learning.lr=0.001"]
    start += ["--checkpoint_seconds=0"]  # So that the kills meet many writes.
    last, partial, rng = Path("run/last.ckpt"), Path("run/.last.ckpt.partial"), random.Random(0)
    inside_saves, places = 0, set()

    def stamp():
        return last.exists() and last.stat().st_mtime_ns

    for kill in range(20):
        arguments = ["fit", f"--ckpt_path={last}"] if kill else [*start, "--run_dir=run"]
        process = processes.Process(target=main, args=[arguments])
        before = stamp()
        process.start()
        try:
            for _ in range(rng.randint(2, 5)):
                wait_for(lambda before=before: stamp() != before, pause=0.0005)
                before = stamp()
            if inside_saves < 8:
                wait_for(partial.exists, pause=0)
            else:
                time.sleep(rng.uniform(0, 0.01))
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -9
        inside_saves += partial.exists()
        places.add(tuple(read_checkpoint(last)["cl_replay"]["cursor"].values()))
        assert not results("run")["complete"]
    assert inside_saves >= 5
    assert len({place[:2] for place in places}) > 1

    cli("fit", f"--ckpt_path={last}")
    cli(*start, "--run_dir=whole")
    assert results("run")["matrix"] == results("whole")["matrix"]
    assert same_weights(*(read_checkpoint(f"{run}/last.ckpt")["state_dict"] for run in ("run", "whole")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(npz, capsys, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(Path(npz).parent))
    typed = "model:\n  replay: hybrid\n  objective: der++\n  buffer: per_class\n  learning: {lr: 1e-4}\n"
    typed += "data:\n  source: ~/patterns.npz\n  scenario: Class\n"
    Path("typed.yaml").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    flags = ["--model.replay=Hybrid", "--model.objective=DERPlusPlus", "--model.learning.lr=0.0001"]
    clean = printed_config(capsys, *flags, "--data.scenario=class", "--data.source=~/patterns.npz")
    assert printed_config(capsys, "--config=typed.yaml") == clean
    cli("fit", "--config=typed.yaml", "--model.backbone", "mlp", "--trainer.fast_dev_run=true")
    assert "Task 2" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["model:\n\treplay: Hybrid", "- a list", "", "data: {}\ndata: {}"])
def test_a_config_that_is_no_config(capsys, text):
    Path("mine.yaml").write_text(text)
    assert "mine.yaml" in refused(capsys, "fit", "--config=mine.yaml")


def test_help_and_the_strategies_import_nothing_heavy():
    script = """
import contextlib, sys
from cl_replay.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"torch", "numpy"} & sys.modules.keys()
import torch
before = {name.partition(".")[0] for name in sys.modules}
from cl_replay import Hybrid
print({name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names)
"""
    assert run_python("-c", script)[0].splitlines()[-1] == "set()"
