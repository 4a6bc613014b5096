"""What each release stored still opens, and what it computed still comes out. pin_release.py wrote the files."""

import csv
import json
import shutil
from pathlib import Path

import pin_release
import pytest
import torch
from pin_release import outcome
from support import ROOT, cli, results

from cl_replay.training import Classifier

RELEASE = ROOT / "tests" / "release" / "f2d4316"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def assert_holds(now, then, where="results"):
    """Fields may have been added since."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=1e-5, abs=1e-5), where
    else:
        assert now == then, where


@pytest.mark.parametrize("name", pin_release.STOPPED)
def test_a_checkpoint_from_inside_a_task_goes_on_to_the_releases_result(name):
    cursor = torch.load(RELEASE / f"{name}.ckpt")["cl_replay"]["cursor"]
    assert cursor["task"] > 0 and cursor["epoch"] > 0
    cli("fit", "--ckpt_path", RELEASE / f"{name}.ckpt", "--trainer.max_steps=-1", "--run_dir=run")
    assert_holds(outcome("run"), EXPECTED["resumed"][name])


def test_a_fork_point_forks():
    cli("fit", "--ckpt_path", RELEASE / "task-0.ckpt", pin_release.FORK, "--run_dir=run")
    assert_holds(outcome("run"), EXPECTED["fork"])


@pytest.mark.parametrize("name", pin_release.CONFIGS)
def test_a_config_gives_the_releases_numbers(name):
    cli("fit", *pin_release.CONFIGS[name], "--run_dir=run")
    assert_holds(outcome("run"), EXPECTED["configs"][name])


def test_a_sweep_is_finished_and_reports_the_same(capsys):
    shutil.copytree(RELEASE / "sweep", "sweep")
    cli("sweep", RELEASE / "sweep.yaml", "--output=sweep")
    assert "0 of 4 runs to do" in capsys.readouterr().out
    cli("report", "sweep", "--output=report.csv")
    now, then = (list(csv.reader((folder / "report.csv").read_text().splitlines())) for folder in (Path(), RELEASE))

    def rounded(row):
        """SciPy's quantiles differ in their last digits between versions. Later columns come last."""
        return [f"{float(x):.7f}" if "." in x else x for x in row[: len(then[0])]]

    assert [row for row in map(rounded, then) if row not in map(rounded, now)] == []


def test_a_finished_run_is_tested_loaded_and_run_again_from_its_config(capsys):
    [folder] = (RELEASE / "sweep").glob("hybrid-seed1-*")
    then = results(folder)
    cli("test", "--ckpt_path", folder / "last.ckpt")
    assert f"{100 * then['acc']:.2f}" in capsys.readouterr().out
    assert Classifier.load_from_checkpoint(folder / "last.ckpt").metrics()["bwt"] == then["bwt"]
    cli("fit", "--config", folder / "config.yaml", "--run_dir=again")
    assert_holds(outcome("again"), outcome(folder))

    cli("report", folder, "again")
    assert "Hybrid, seed 1: Run more than once" in capsys.readouterr().out


def test_a_loops_state_goes_on_as_in_the_release():
    loop = pin_release.new_loop()
    loop.load_state_dict(torch.load(RELEASE / "loop.pt", weights_only=True))
    assert pin_release.rest_of_loop(loop) == EXPECTED["loop"]


def test_a_run_with_a_setting_that_the_release_lacked_is_another_variant(capsys):
    [folder] = (RELEASE / "sweep").glob("concurrent-seed0-*")
    cli("fit", "--config", folder / "config.yaml", "--seed_everything=1", "--model.init=xavier", "--run_dir=new")
    cli("report", folder, "new")
    out = capsys.readouterr().out
    assert "Concurrent, init=None" in out and "Concurrent, init=xavier" in out
