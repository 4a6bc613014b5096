"""Further metrics, each class's recall, and the verdict on two checkpoints."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from support import (
    cli,
    code_blocks,
    customers,
    fit,
    read_rows,
    refused,
    results,
    saved,
    tiny_model,
    tiny_stream,
    write_rows,
)
from torchmetrics.classification import MulticlassCalibrationError

from cl_replay import Concurrent, replay
from cl_replay.errors import UsageError
from cl_replay.inference.verdict import Verdict
from cl_replay.models import MLP
from cl_replay.training import Classifier, RunFolder
from cl_replay.training.classification.further_metrics import FurtherMetric, further_metrics


def macro_f1(y, p):
    return sk.f1_score(y, p.argmax(1), labels=np.unique(y), average="macro")


def auroc(y, p):
    return np.mean([sk.roc_auc_score(y == label, p[:, label]) for label in np.unique(y)])


EXPECTED = {
    "macro_f1": macro_f1,
    "balanced_accuracy": lambda y, p: sk.recall_score(y, p.argmax(1), labels=np.unique(y), average="macro"),
    "auroc": auroc,
    "MulticlassMatthewsCorrCoef": lambda y, p: sk.matthews_corrcoef(y, p.argmax(1)),
}


def answers(seed, classes, count=60):
    """Skewed labels, of which the last class may have none, and two models' scores with ties."""
    rng = np.random.default_rng(seed)
    y = np.r_[0, 1, rng.geometric(0.5, count - 2) % max(2, classes - seed % 2)]
    return y, [torch.from_numpy((rng.normal(size=(count, classes)) + np.eye(classes)[y]).round(1)) for _ in "ab"]


@pytest.mark.parametrize("seed", range(12))
def test_metrics_match_scikit_learn(seed):
    y, (scores, _) = answers(seed, classes=2 + seed // 2)
    for name, expected in EXPECTED.items():
        found = FurtherMetric.parse(name).of(scores.softmax(1), torch.from_numpy(y))
        assert found == pytest.approx(expected(y, scores.softmax(1).numpy()), abs=1e-6), name


@pytest.mark.parametrize("seed", range(4))
def test_paired_intervals_match_scipy(seed):
    """The jackknife of a mean over equal groups is the t interval of the groups' means."""
    y, scores = answers(seed, classes=3)
    micro = further_metrics([{"class_path": "MulticlassAccuracy", "init_args": {"average": "micro"}}])
    found = Verdict(["abc"[n] for n in y], [(list("abc"), own) for own in scores], micro)
    right = [(own.numpy().argmax(1) == y).astype(float) for own in scores]
    groups = np.random.default_rng(0).permutation(60) % 20
    by_group = [np.bincount(groups, own) / 3 for own in right]
    for figures, pair in zip(found.figures.values(), (right, by_group), strict=True):
        low, high = stats.ttest_rel(*pair).confidence_interval()
        assert (figures["low"], figures["high"]) == pytest.approx((low, high), abs=1e-5)
    assert found.broken == np.flatnonzero(right[1] > right[0]).tolist()


def judged(labels, new, old, limit, weights=None, further=()):
    """Each model is its classes and its guesses, with a letter for each."""
    models = [(list(own), torch.eye(len(own))[list(map(own.index, guesses))]) for own, guesses in (new, old)]
    found = Verdict(list(labels), models, further_metrics(further))
    return found, list(found.failures(limit, weights or dict.fromkeys(old[0], 1)))


def test_new_classes_cannot_hide_a_loss_on_the_old_ones():
    labels, guesses = "a" * 10 + "b" * 10 + "c" * 30, "a" * 10 + "b" * 7 + "a" * 3 + "c" * 30
    models = ("cba", guesses), ("ab", labels.replace("c", "a"))
    found, failures = judged(labels, *models, 14.9)
    assert failures == ["ACC is worse by 15, and 14.9 is allowed"] and judged(labels, *models, 15)[1] == []
    plain = found.as_plain_data()
    assert (plain["rows"], plain["new_classes"], plain["metrics"]["acc"]["new"]) == (20, ["c"], 0.85)
    text = "\n".join(found.lines())
    assert "3 rows were right and are now wrong; 0 went" in text and "new class" in text
    distance = {"MulticlassHammingDistance": 0.01}
    assert judged(labels, *models, distance, further=list(distance))[1] != []


def test_a_verdict_fails_on_a_lost_class_and_when_it_cannot_tell():
    labels = "a" * 195 + "b" * 5
    assert "no row of b right" in judged(labels, ("ab", "a" * 200), ("ab", labels), 5)[1][0]
    assert "no row of b right" in judged("b" * 200, ("ab", "a" * 200), ("ab", labels), 5, {"b": 1})[1][0]
    assert "too few" in judged("c" * 50, ("abc", "c" * 50), ("ab", "a" * 50), 5)[1][0]
    same = "a" * 50, ("ab", "a" * 50), ("ab", "a" * 50), 5
    assert "no row is of b" in judged(*same, {"a": 94, "b": 6})[1][0] and judged(*same, {"a": 96, "b": 4})[1] == []


@pytest.mark.parametrize("scenario", ["class", "task"])
def test_a_run_measures_each_task_all_samples_and_each_class(npz, scenario):
    stream = tiny_stream(npz, scenario=scenario)
    model = fit(tiny_model(metrics=list(EXPECTED), learning={"lr": 0.002}), stream, RunFolder("run")).eval()
    with torch.no_grad():
        ps = [model.network(x, task).double().softmax(1).numpy() for task, (x, _) in enumerate(stream.test)]
    ys, found = [y.numpy() for _, y in stream.test], results("run")
    y, p = np.concatenate(ys), np.concatenate(ps)
    for name, expected in EXPECTED.items():
        row, matrix = list(map(expected, ys, ps)), found[f"matrix_{name}"]
        assert matrix[-1] == pytest.approx(row, abs=1e-6)
        assert found[name] == pytest.approx(expected(y, p) if scenario == "class" else np.mean(row), abs=1e-6)
        drops = [matrix[later][task] - matrix[task][task] for later, task in ((1, 0), (2, 0), (2, 1))]
        assert found[f"{name}_bwt"] == pytest.approx(np.mean(drops))
    assert [each["recall"] for each in found["per_class"]] == pytest.approx(
        sk.recall_score(y, p.argmax(1), average=None)
    )
    assert [each["name"] for each in found["per_class"]] == [x for own in found["class_names"] for x in own]
    assert 0.2 < found["macro_f1"] < 0.99


def test_a_class_with_arguments_is_stored_and_a_bad_metric_is_refused_before_training(npz):
    path = "torchmetrics.classification.MulticlassAccuracy"
    asked = [{"class_path": path, "init_args": {"top_k": 6}}, MulticlassCalibrationError]
    fit(tiny_model(metrics=asked), tiny_stream(npz, scenario="class"), RunFolder("run"))
    assert results("run")["MulticlassAccuracy"] == 1
    loaded = Classifier.load_from_checkpoint("run/last.ckpt")
    assert loaded.asked_metrics == {"MulticlassAccuracy": True, "MulticlassCalibrationError": False}
    for given, message in (
        ("macro-f1", "did you mean"),
        ("BinaryAUROC", "Multiclass form"),
        ("pathlib.Path", "not a torch"),
    ):
        with pytest.raises(UsageError, match=message):
            tiny_model(metrics=[given])
    model = tiny_model(metrics=[{"class_path": "MulticlassRecall", "init_args": {"average": "none"}}])
    with pytest.raises(UsageError, match="must give one number"):
        fit(model, tiny_stream(npz))
    assert not model.history.plans


def test_reports_show_further_metrics_and_the_classes_that_lost_most(config, capsys):
    flags = [f"--config={config}", "--data.scenario=class", "--model.metrics=[macro_f1, MulticlassHammingDistance]"]
    cli("fit", *flags, "--model.replay=Finetune", "--run_dir=runs/a")
    cli("fit", *flags, "--model.replay=Concurrent", "--run_dir=runs/b")
    capsys.readouterr()
    cli("report", "runs", "--classes", "--columns", "delta_macro_f1", "MulticlassHammingDistance")
    text, (a, b) = capsys.readouterr().out, (results(f"runs/{name}") for name in "ab")
    assert (
        f"{100 * (a['macro_f1'] - b['macro_f1']):+.2f}" in text and f"{a['MulticlassHammingDistance']:.4f}" in text
    )
    worst = min(a["per_class"], key=lambda each: each["recall"] - each["best_recall"])
    first = next(line for line in text.split("lost most")[1].splitlines() if line.startswith("Finetune")).split()
    assert first[1:4] == [worst["name"], f"{100 * worst['best_recall']:.2f}", f"{100 * worst['recall']:.2f}"]
    assert worst["best_recall"] > worst["recall"]


def test_the_page_on_tables_goes_from_two_files_to_a_verdict_and_an_export(capsys, monkeypatch):
    write_rows("january.csv", customers(200))
    february = customers(210, 1, ("stay", "leave", "pause"), month=2)
    february = [row | {"spend": 300} if row["outcome"] == "pause" else row for row in february]
    february = [row | {"plan": "Gold", "spend": ""} if n < 4 else row for n, row in enumerate(february)]
    write_rows("february.csv", february)
    write_rows("requests.csv", [{"customer": "c0-0"}])
    for line in "".join(code_blocks("tables.md", "sh")).replace("\\\n", "").splitlines():
        if "january" in line or "february" in line:
            cli(*shlex.split(line)[1:])
    assert "Passed" in capsys.readouterr().out and sum(results("runs/cleaned")["memory"]) == 160 + 168 - 1
    assert json.loads(Path("verdict.json").read_text())["passed"] is True
    assert {row["id"] for row in read_rows("now-wrong.csv")} < {f"c{n}-{row}" for n in (0, 1) for row in range(210)}

    monkeypatch.syspath_prepend(".")
    exec(code_blocks("tables.md", "python")[0], found := {})
    served = found["answers"](found["model"](torch.from_numpy(found["encode"](february))))
    del sys.modules["model_inputs"]
    expected = read_rows("answers.csv")
    assert [name for name, _ in served] == [row["prediction"] for row in expected] and len(dict(served)) == 3
    assert [p for _, p in served] == pytest.approx([float(row["probability"]) for row in expected], abs=1e-5)

    # The other way round, the model that lacks a class fails.
    backwards = [
        "test",
        "--ckpt_path=runs/january/last.ckpt",
        "--versus=runs/february/last.ckpt",
        "--input=february.csv",
    ]
    with pytest.raises(SystemExit) as stop:
        cli(*backwards, "--model.metrics=null", "--max_loss=5", "--output=wrong.csv", "--json=verdict.json")
    out, err = capsys.readouterr()
    assert stop.value.code == 3 and "FAILED: ACC is worse" in out and "70 rows count as wrong" in err
    assert json.loads(Path("verdict.json").read_text())["passed"] is False
    cli("predict", "--ckpt_path=runs/january/last.ckpt", "--input=february.csv", "--output=earlier.csv")
    rows = zip(february, expected, read_rows("earlier.csv"), strict=True)
    broken = [row["customer"] for row, old, new in rows if old["prediction"] == row["outcome"] != new["prediction"]]
    assert [row["customer"] for row in read_rows("wrong.csv")] == broken
    assert "did you mean 'macro_f1'" in refused(
        capsys, *backwards, "--max_loss={macro_f: 1}", "--json=verdict.json"
    )
    assert not Path("verdict.json").exists()
    assert "would overwrite" in refused(capsys, *backwards, "--output=february.csv")

    forwards = ["test", "--ckpt_path=runs/february/last.ckpt", "--versus=runs/january/last.ckpt", "--max_loss=50"]
    cli(*forwards, "--input=february.csv")
    assert "only the new model was trained on them" in capsys.readouterr().err
    Path("january.csv").unlink()
    with pytest.raises(SystemExit, match="3"):
        cli(*forwards)
    assert "task 0 are gone" in capsys.readouterr().out


@pytest.mark.parametrize("owner", ["--data.id=customer", "--data.ignore=[customer]"])
def test_a_verdict_counts_a_row_once_although_each_months_file_repeats_it(owner):
    write_rows("january.csv", customers(200))
    write_rows("february.csv", customers(200) + customers(100, 1, month=2))
    settings = ["--config=table", "--data.label=outcome", owner, "--model.learning.epochs=1"]
    cli("fit", *settings, "--data.source=january.csv", "--run_dir=january")
    cli("fit", "--extend=january", "--data.source=february.csv", "--run_dir=february")
    cli("test", "--ckpt_path=february/last.ckpt", "--versus=january/last.ckpt", "--json=verdict.json")
    assert json.loads(Path("verdict.json").read_text())["rows"] == 300 / 5


def test_a_checkpoint_on_labelled_arrays(npz, config, capsys):
    cli("fit", f"--config={config}", "--data.scenario=class", "--run_dir=run")
    capsys.readouterr()
    cli("test", "--ckpt_path=run/last.ckpt", f"--input={npz}")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "On 42 rows, in percent:" and lines[1].split() == [
        "ACC",
        f"{100 * results('run')['acc_pooled']:.2f}",
    ]


@pytest.mark.parametrize("readout", [replay.Ridge(), replay.ClassMeans(), replay.NearestMean()])
def test_a_readouts_probabilities_are_calibrated(readout):
    """Classes are Gaussians with unit variance, so the true probabilities are known."""
    rng, y = np.random.default_rng(0), np.arange(3000) % 6
    x = (2 * np.eye(6)[y] + rng.normal(size=(3000, 6))).astype(np.float32)
    stream = saved({"x": x, "y": y}, num_tasks=1, scenario="class", class_order=list(range(6)), standardize="none")
    settings = {"backbone": MLP([]), "freeze_backbone": True, "buffer": replay.PerClass(400), "readout": readout}
    model = fit(tiny_model(Concurrent(), {"epochs": 1, "batch_size": 512}, **settings), stream)
    x, _ = stream.test[0]
    assert (model(x).softmax(1) - (2 * x).softmax(1)).abs().mean() < 0.025
