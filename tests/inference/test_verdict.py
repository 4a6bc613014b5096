"""Further metrics, each class's recall, and the verdict on two checkpoints."""

import shlex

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
    tiny_model,
    tiny_stream,
    write_rows,
)
from torchmetrics.classification import MulticlassCalibrationError

from cl_replay.errors import UsageError
from cl_replay.inference import verdict
from cl_replay.inference.verdict import Verdict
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
def test_paired_intervals_match_scipy(seed, monkeypatch):
    monkeypatch.setattr(verdict, "RESAMPLES", 60)
    y, scores = answers(seed, classes=3)
    found = Verdict(["abc"[n] for n in y], [(list("abc"), own) for own in scores], further_metrics(["macro_f1"]))
    new, old = (own.numpy() for own in scores)
    right = [(own.argmax(1) == y).astype(float) for own in (new, old)]
    draws = {"n_resamples": 60, "batch": 1, "method": "percentile", "random_state": np.random.default_rng(0)}
    resampled = stats.bootstrap(
        [np.arange(len(y))], lambda n: macro_f1(y[n], new[n]) - macro_f1(y[n], old[n]), **draws
    )
    expected = stats.ttest_rel(*right).confidence_interval(), resampled.confidence_interval
    for change, interval in zip(found.changes, expected, strict=True):
        assert (change.low, change.high) == pytest.approx(tuple(interval), abs=1e-6)
    assert found.broken == np.flatnonzero(right[1] > right[0]).tolist()


def test_models_are_matched_by_class_name_and_a_limit_follows_the_metrics_direction():
    new, old = (["b", "a", "c"], 9 * torch.eye(3)[[1, 1, 1, 2]]), (["a", "b"], torch.eye(2)[[0, 1, 1, 0]])
    found = Verdict(["a", "b", "b", "c"], [new, old], further_metrics(["MulticlassHammingDistance"]))
    assert [x for each in found.changes for x in (each.old, each.new)] == pytest.approx(
        [3 / 4, 2 / 4, 1 / 3, 1 / 3]
    )
    assert found.failures(25) == [] and found.failures({"acc": 24.9}) == ["ACC is worse by 25, and 24.9 is allowed"]
    assert "2 rows were right and are now wrong; 1 were wrong and are now right" in found.text()
    assert "Never predicted by the new model: b" in found.text()
    worse = Verdict(
        ["a", "b"],
        [(["a", "b"], torch.eye(2)[order]) for order in ([1, 0], [0, 1])],
        further_metrics(["MulticlassHammingDistance"]),
    )
    assert worse.failures({"MulticlassHammingDistance": 0.5}) != []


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


def test_the_page_on_tables_goes_from_two_files_to_a_verdict_and_an_export(capsys):
    write_rows("january.csv", customers(200))
    february = customers(210, 1, ("stay", "leave", "pause"), month=2)
    write_rows("february.csv", [february[0] | {"plan": "Gold", "spend": ""}, *february[1:]])
    write_rows("requests.csv", [{"customer": "c0-0"}])
    for line in "".join(code_blocks("tables.md", "sh")[:-1]).splitlines():
        cli(*shlex.split(line)[1:])
    assert "Passed" in capsys.readouterr().out and sum(results("runs/cleaned")["memory"]) == 160 + 168 - 1
    assert {row["id"] for row in read_rows("now-wrong.csv")} < {f"c{n}-{row}" for n in (0, 1) for row in range(210)}
    exec(code_blocks("tables.md", "python")[0], found := {})
    expected = read_rows("answers.csv")
    assert found["predictions"] == [row["prediction"] for row in expected] and len(set(found["predictions"])) == 3
    assert found["scores"].softmax(1).amax(1).tolist() == pytest.approx(
        [float(x["probability"]) for x in expected], abs=1e-5
    )

    # The other way round, the model that lacks a class fails.
    backwards = [
        "test",
        "--ckpt_path=runs/january/last.ckpt",
        "--versus=runs/february/last.ckpt",
        "--input=february.csv",
    ]
    with pytest.raises(SystemExit) as stop:
        cli(*backwards, "--model.metrics=null", "--max_loss=5", "--output=wrong.csv")
    out, err = capsys.readouterr()
    assert stop.value.code == 3 and "FAILED: ACC is worse" in out
    assert "70 rows count as wrong, since it lacks pause" in err and "training samples flatter it: 168" in err
    cli("predict", "--ckpt_path=runs/january/last.ckpt", "--input=february.csv", "--output=earlier.csv")
    rows = zip(february, expected, read_rows("earlier.csv"), strict=True)
    broken = [row["customer"] for row, old, new in rows if old["prediction"] == row["outcome"] != new["prediction"]]
    assert [row["customer"] for row in read_rows("wrong.csv")] == broken
    assert "did you mean 'macro_f1'" in refused(capsys, *backwards, "--max_loss={macro_f: 1}")
    assert "would overwrite" in refused(capsys, *backwards, "--output=february.csv")


def test_a_checkpoint_on_labelled_arrays(npz, config, capsys):
    cli("fit", f"--config={config}", "--data.scenario=class", "--run_dir=run")
    capsys.readouterr()
    cli("test", "--ckpt_path=run/last.ckpt", f"--input={npz}")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "On 42 rows, in percent:" and lines[1].split() == [
        "ACC",
        f"{100 * results('run')['acc_pooled']:.2f}",
    ]
