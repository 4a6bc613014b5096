"""The regressor on a user's features and on images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from support import cli, fit, refused, results

from cl_replay import Concurrent, Finetune, Hybrid
from cl_replay.data import ImageRegression, RegressionFile
from cl_replay.errors import UsageError
from cl_replay.models import Pretrained
from cl_replay.replay import Everything, TrueGap
from cl_replay.training import Regressor

OWN = ["fit", "--model=cl_replay.training.Regressor", "--data=RegressionFile", "--data.source=own.npz"]


def write_file(**changes):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 18), ("test", 12)):
        x = rng.normal(size=(count, 30)).astype(np.float32)
        x[3] = x[0]  # Of one task, with another target.
        arrays |= {f"x_{split}": x, f"y_{split}": rng.normal(size=count), f"task_{split}": np.arange(count) % 3}
    np.savez("own.npz", **{name: x for name, x in (arrays | changes).items() if x is not None})
    return [arrays[f"{part}_{split}"].astype(float) for split in ("train", "test") for part in ("x", "y", "task")]


@pytest.mark.parametrize("ridge", [None, 2.5])
def test_each_stage_is_scikit_learns_fit_to_what_is_left(ridge):
    x, y, tasks, x_test, y_test, test_tasks = write_file()
    run, w = fit(Regressor(Concurrent(), Everything(), ridge=ridge), RegressionFile("own.npz")), np.zeros(30)
    for task in range(3):
        own, left = x[tasks <= task], (y - x @ w)[tasks <= task]
        w += Ridge(ridge, fit_intercept=False).fit(own, left).coef_ if ridge else np.linalg.lstsq(own, left)[0]
        errors = [np.mean((x_test @ w - y_test)[test_tasks == old] ** 2) for old in range(task + 1)]
        assert run.history.matrix[task][: task + 1] == pytest.approx(errors)


def test_a_run_resumes_and_validates_without_its_test_samples(capsys):
    write_file()
    cli(*OWN, "--data.validation=0.34", "--run_dir=whole")
    assert "12 training and 6 validation samples" in capsys.readouterr().out
    write_file(y_test=np.zeros((12, 1)))
    cli(*OWN, "--data.validation=0.34", "--run_dir=broken", "--trainer.max_steps=2")
    cli("fit", "--ckpt_path=broken/last.ckpt", "--trainer.max_steps=-1")
    assert results("broken")["matrix"] == results("whole")["matrix"]
    assert results("broken")["source_fingerprint"] != results("whole")["source_fingerprint"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"task_test": None}, "no array 'task_test'"),
        ({"task_train": np.arange(18) % 3 + 1}, "must count from 0"),
        ({"task_test": np.arange(12) % 2}, "3 tasks to train on and 2"),
        ({"y_train": np.zeros((18, 2))}, "one number for each of 18"),
        ({"y_train": np.full(18, np.nan)}, "holds NaN"),
        ({"y_train": np.array(["1"] * 18)}, "real numbers"),
        ({"x_test": np.arange(360).reshape(12, 30)}, "x_test runs from 0 to 359"),
        ({"y_test": np.arange(12) + 150}, "y_test runs from 150 to 161"),
        ({"x_test": np.zeros((12, 29))}, "differ in their features"),
    ],
)
def test_a_wrong_file_is_refused(capsys, changes, named):
    write_file(**changes)
    assert named in refused(capsys, *OWN)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("offset", "reviews", "noted"), [(0, "last", []), (5000, "first", ["erase", "mean training"])]
)
def test_a_run_says_when_a_review_is_erased_or_a_constant_would_do_better(capsys, offset, reviews, noted):
    x, tasks = np.random.default_rng(0).normal(size=(90, 4)), np.arange(90) % 3
    arrays = {"x": x, "y": x.sum(1) + offset, "task": tasks}
    np.savez("own.npz", **{f"{name}_{split}": arrays[name] for name in arrays for split in ("train", "test")})
    hybrid = ["--model.replay=Hybrid", "--model.replay.threshold=2", f"--model.replay.reviews={reviews}"]
    cli(*OWN, *hybrid, "--model.buffer.capacity=3", "--run_dir=run")
    assert [words for note in results("run")["notes"] for words in noted if words in note] == noted
    assert len(results("run")["notes"]) == len(noted)
    [row] = (line for line in capsys.readouterr().out.splitlines() if line.startswith("after task 2"))
    assert [float(cell) for cell in row.split()[3:]] == pytest.approx(results("run")["matrix"][2], abs=1e-4)


def images(**settings):
    stream = ImageRegression(**{"num_tasks": 3, "samples": 200, "random_features": 900, "seed": 0, **settings})
    stream.setup()
    return stream


def test_only_the_outlier_flips_and_no_image_is_used_twice():
    stream = images(flipped=10)
    first, outlier, last = (own.y for own in stream.test)
    assert torch.equal(first, last) and torch.equal(first, -outlier) and abs(first.mean()) < 0.1
    assert (images(flipped=3).test[1].y != first).double().mean() == pytest.approx(0.3, abs=0.05)
    every = torch.cat([*(own.x for own in stream.train), stream.test[0].x])
    assert len(every.unique(dim=0)) == len(every) and stream.train[0].x.square().mean() == pytest.approx(1)
    # To answer 0 has an error of 1, and the opposite of the right answer one of 4.
    [learned, _, _], [forgotten, flipped, _], _ = fit(Regressor(Finetune()), stream).history.matrix
    assert learned < 0.4 and flipped < 0.6 and forgotten > 2.5
    with pytest.raises(UsageError, match="no true vectors"):
        fit(Regressor(Hybrid(TrueGap())), stream)


@pytest.mark.real_data
def test_the_mnist_preset_beats_a_constant():
    cli("fit", "--config=linear-mnist", "--run_dir=run")
    assert results("run")["generalization"] < 0.95 and not results("run")["notes"]


def test_a_backbones_features_take_the_place_of_the_pixels(monkeypatch):
    monkeypatch.setattr(Pretrained, "build", lambda self, shape: torch.nn.AvgPool2d(2))
    pooled, pixels = (images(random_features=None, backbone=each).test[0].x for each in (Pretrained(), None))
    by_hand = pixels.view(-1, 4, 2, 4, 2).mean((2, 4)).flatten(1)
    assert np.corrcoef(pooled.flatten(), by_hand.flatten())[0, 1] == pytest.approx(1)
