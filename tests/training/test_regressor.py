import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, fit, on, refused, results, same_weights, tiny_model, tiny_stream

from cl_replay import Concurrent, Hybrid, Sequential
from cl_replay.data import RegressionStream
from cl_replay.linear import BestPlan, Clustered, GivenTruths, expected_errors
from cl_replay.replay import GradientCosine, TaskBalanced, TrueGap
from cl_replay.training import Regressor, RunFolder
from cl_replay.training.regressor import PLAIN_SGD


def stream(seed=0, **settings):
    defaults = {"num_tasks": 3, "dim": 60, "samples": [8, 5, 7], "noise": 0.2, "truths": Clustered([0])}
    return RegressionStream(**{**defaults, **settings}, seed=seed)


def model(strategy, **settings):
    return Regressor(strategy, TaskBalanced(6), seed=0, **settings)


@pytest.mark.parametrize("dim", [60, 9])
def test_the_closed_form_is_the_closest_least_squares_fit(dim):
    batches, data = [], stream(dim=dim)
    run = fit(model(Hybrid(TrueGap())), data, on("on_train_batch_start", lambda _, b, __: batches.append(b)))
    assert [len(y) for _, y in batches] == [8, 5, 6, 10, 3]
    assert ["N < dim - 1 = 8" in note for note in run.notes()] == [True] * (dim == 9)
    w = np.zeros(dim)
    for x, y in ((x.numpy(), y.numpy()) for x, y in batches):
        w += np.linalg.lstsq(x, y - x @ w)[0]
    np.testing.assert_allclose(run.weights.detach(), w, atol=1e-10)
    np.testing.assert_allclose(run.history.matrix[-1], ((w - data.truths.numpy()) ** 2).sum(1))


@pytest.mark.parametrize("strategy", [Concurrent(), Sequential(), Hybrid(GradientCosine())])
def test_sgd_converges_to_the_closed_form(strategy):
    recipe = replace(PLAIN_SGD, epochs=90, batch_size=7, lr=0.8)
    exact = fit(model(strategy), stream())
    descended = fit(model(strategy, solver="sgd", learning=recipe, review=recipe), stream())
    torch.testing.assert_close(descended.weights, exact.weights, rtol=0, atol=1e-8)


@pytest.mark.parametrize("stored", [False, True])
def test_memory_is_fresh_or_stored(stored):
    inputs = []
    note = on("on_train_batch_start", lambda _, batch, __: inputs.append(set(batch[0][:, 0].tolist())))
    fit(model(Sequential()), stream(stored=stored), note)
    first, _, review, _, again, _ = inputs
    assert (again < review < first) if stored else not (review & first or again & review)


def test_runs_average_to_the_theory():
    runs = [fit(model(BestPlan()), stream(seed)) for seed in range(60)]
    theory = expected_errors(BestPlan(), TaskBalanced(6), stream().problem)
    assert [plan["stages"] for plan in runs[0].history.plans] == [plan.stages for plan in theory.plans]
    for metric in ("forgetting", "generalization"):
        values = [run.metrics()[metric] for run in runs]
        assert np.mean(values) == pytest.approx(getattr(theory, metric), abs=4 * np.std(values) / 60**0.5)


def test_the_best_plan_for_given_vectors_drives_a_classifier(npz):
    vectors = np.zeros((3, 200))
    vectors[:, 0] = [-1, 1, 1]
    plans = fit(tiny_model(BestPlan(truths=GivenTruths(vectors))), tiny_stream(npz)).history.plans
    assert plans[2]["stages"] == [[2], [0], [1]]


def test_resume_and_load():
    def run(*callbacks, **flags):
        recipe = replace(PLAIN_SGD, epochs=3, batch_size=4, momentum=0.5)
        return fit(model(Sequential(), solver="sgd", learning=recipe, review=recipe), stream(), *callbacks, **flags)

    run(RunFolder("run"), max_steps=14)
    assert same_weights(run(RunFolder(), ckpt_path="run/last.ckpt"), whole := run())
    assert same_weights(Regressor.load_from_checkpoint("run/last.ckpt"), whole)


def test_the_linear_preset(capsys):
    cli("fit", "--config", "linear", "--run_dir", "run", "--model.replay", "BestPlan", "--data.truths.gap", 2)
    found = results("run")
    assert (found["measure"], found["replayed_samples"]) == ("error", "fresh")
    assert found["generalization"] == pytest.approx(np.mean(found["matrix"][-1]))
    assert found["generalization"] == pytest.approx(1.2137, abs=0.12)
    assert f"generalization {found['generalization']:.4f}" in capsys.readouterr().out
    cli("test", "--ckpt_path", "run/last.ckpt")
    assert f"{found['generalization']:.4f}" in capsys.readouterr().out
    assert "model.solver" in refused(capsys, "fit", "--config", "linear", "--model.learning.lr", 0.1)


def theory(capsys, *flags):
    cli("theory", "--json", *flags)
    return json.loads(capsys.readouterr().out)


def test_the_theory_command(capsys):
    setting = ["--tasks", 4, "--dim", 100, "--samples", 20, "--memory", 17, "--noise", 0.5, "--gap", 1]
    found = theory(capsys, *setting, "--replay", "Sequential")
    assert (found["forgetting"], found["generalization"]) == pytest.approx((0.072630, 1.037508), abs=5e-7)
    published = theory(capsys, "--gap", 2, "--memory", "all", "--no_interference")
    assert (round(published["generalization"], 6), "not exact" in published["form"]) == (1.328572, True)
    assert theory(capsys, "--tasks", 1)["forgetting"] is None
    cli("theory", "--gap", 2, "--versus", "Sequential")
    out = capsys.readouterr().out
    assert all(number in out for number in ("0.139539", "1.213735", "0.3947", "0.4571"))


def test_outside_the_theory_the_command_names_the_limit_and_still_simulates(capsys):
    assert "N < dim - 1 = 29" in refused(capsys, "theory", "--dim", 30)
    assert "2T/(T-1) = 2.5" in refused(capsys, "theory", "--gap", 3)
    found = theory(capsys, "--dim", 30, "--trials", 20)
    assert found["generalization"] is None
    assert found["simulated_generalization"] > 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--gap", 1, "--truths", "orthonormal"], "--truths"),
        (["--memory", 24, "--buffer", "Everything"], "--buffer"),
        (["--figure", "buffers", "--dim", 9], "dim"),
        (["--values", 0], "--sweep"),
        (["--truths", "Clustered", "--truths.gap", 5], "gaps"),
        (["--gap", "nan"], "gap"),
        (["--dim", 0], "dim"),
        (["--tasks", 3, "stray"], "tasks"),
        (["stray"], "stray"),
        (["--gapp", 1], "gapp"),
    ],
)
def test_the_theory_command_refuses_mistakes(capsys, flags, named):
    assert named in refused(capsys, "theory", *flags)


@pytest.mark.parametrize(
    ("flags", "shown"), [(["--help_all"], "--stored"), (["--replay.help", "Hybrid"], "max_reviews")]
)
def test_the_theory_commands_help(capsys, flags, shown):
    with pytest.raises(SystemExit, match="0"):
        cli("theory", "--json", *flags)
    assert shown in capsys.readouterr().out


def test_the_theory_commands_short_help_fits_a_screen_and_names_only_real_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    cli("theory", "-h")
    short = capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        cli("theory", "--help_all")
    named, real = (set(re.findall(r"--[\w.]+\w", text)) for text in (short, capsys.readouterr().out))
    assert len(short.splitlines()) < 25 and named - real == {"--help_all"}


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("axis", "values"), [("gap", [0, 2]), ("memory", [0, 24]), ("dim", [30, 500]), ("noise", [0.5, 0])]
)
def test_sweeps_pass_through_a_known_point(axis, values):
    cli("theory", "--gap", 2, "--sweep", axis, "--values", *values, "--trials", 30, "--output", "out.png")
    [known] = [row for row in rows("out.csv") if float(row[axis]) == values[1]]
    assert float(known["generalization"]) == pytest.approx(1.240703, abs=5e-7)
    assert float(known["simulated_generalization"]) == pytest.approx(1.240703, abs=0.03)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_a_stored_buffer_gets_no_line_from_the_fresh_formula():
    cli("theory", "--stored", "--sweep", "gap", "--trials", 5)
    assert {row["generalization"] for row in rows("sweep-gap.csv")} == {""}


def test_the_standard_figures():
    for figure in ("strategies", "buffers", "coefficients"):
        cli("theory", "--figure", figure, "--trials", 5)
    at_two = [row for name in ("strategies.csv", "buffers.csv") for row in rows(name) if row["gap"] == "2.0"]
    expected = [1.240703, 1.213735, 1.130824, 1.240703, 1.218529, 1.428059, 1.328572]
    assert [round(float(row["generalization"]), 6) for row in at_two] == expected
    for panel, sign in zip("abcd", (1, 1, -1, -1), strict=True):
        values = [float(row["coefficient"]) for row in rows("coefficients.csv") if row["panel"] == panel]
        assert (sign * np.diff(values) > 0).all()
