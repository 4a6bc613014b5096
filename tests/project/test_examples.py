import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, cli, results
from support_avalanche import learner, tiny_benchmark

from cl_replay import ReplayLoop
from cl_replay.integrations import StrategyPlugin
from cl_replay.linear import expected_errors, simulate
from cl_replay.replay import ReviewRecipe, TaskBalanced

EXAMPLES = ROOT / "docs" / "examples"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def run(name, most_lines=15):
    assert len((EXAMPLES / name).read_text().splitlines()) <= most_lines
    return runpy.run_path(str(EXAMPLES / name))


def test_avalanche_example():
    found = run("in_avalanche.py")
    assert found["accuracy"] > 0.9
    assert len(found["plugin"].plans[4].scores["GradientCosine"]) == 4


@pytest.mark.parametrize("name", ["plain_loop.py", "online_loop.py"])
def test_plain_loop_example(name):
    from digits import TEST

    x, y = TEST.tensors
    assert (run(name)["model"](x).argmax(1) == y).float().mean() > 0.7


def test_own_model_example():
    assert run("own_model.py")["module"].metrics()["acc"] > 0.85


def test_optuna_example():
    found = run("tune_with_optuna.py", most_lines=20)
    assert found["on_test"] > 0.8 and len({trial.value for trial in found["study"].trials}) > 1


def test_one_strategy_runs_unchanged_in_every_engine(capsys):
    strategy = run("recent.py", most_lines=10)["Recent"]()
    expected = [[[0]], [[1, 0]], [[2, 0, 1]], [[3, 1, 2], [0]], [[4, 2, 3], [0], [1]]]
    for preset, flags in (("demo", ["--model.backbone=MLP", "--model.learning.epochs=1"]), ("linear", [])):
        cli("fit", "--config", preset, "--model.replay=recent.Recent", "--run_dir", preset, *flags)
        assert [plan["stages"] for plan in results(preset)["plans"]] == expected

    theory, simulated = (
        expected_errors(strategy, TaskBalanced(24)),
        simulate(strategy, TaskBalanced(24), trials=100),
    )
    assert [plan.stages for plan in theory.plans] == expected
    assert simulated.generalization == pytest.approx(theory.generalization, abs=4 * simulated.generalization_se)
    cli("theory", "--replay=recent.Recent")
    assert f"{theory.generalization:.6f}" in capsys.readouterr().out

    plugin = StrategyPlugin(strategy, review=ReviewRecipe(epochs=1))
    learner(plugin).train(tiny_benchmark(5).train_stream)
    assert [plan.stages for plan in plugin.plans] == expected

    loop = ReplayLoop(strategy, TaskBalanced(8))
    assert [[stage.tasks for stage in loop.stages("any sequence")] for _ in range(5)] == expected


@pytest.mark.parametrize("page", ["running.md", "linear.md"])
def test_the_manuals_python_runs(page, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    exec(code, {})
    assert re.search(r"0\.\d{4}", capsys.readouterr().out.splitlines()[-1])


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written():
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks:
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True, env=environment)
        else:
            Path({"python": "louder.py", "yaml": "study.yaml"}[language]).write_text(code)
    assert results("runs/second")["plans"][2]["memory_stages"] == [[2, 0, 1]]
    assert "louder" in Path("study.tex").read_text()
