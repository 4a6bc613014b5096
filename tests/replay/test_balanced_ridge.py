"""Ridge with every class weighing the same, against scikit-learn."""

import numpy as np
import pytest
import torch
from pretend_gpu import Gpu
from sklearn.linear_model import RidgeClassifier
from support import fit, tiny_model, uncalibrated

from cl_replay import Finetune
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import MLP
from cl_replay.replay import PerClass, Ridge
from cl_replay.replay.readouts import balanced_sums
from cl_replay.training import Classifier, RunFolder, extend

CENTRES = 0.8 * np.random.default_rng(0).normal(size=(5, 12))


def delivery(name, counts):
    rng, arrays = np.random.default_rng(sum(counts)), {}
    for split, sizes in (("train", counts), ("test", 30 * (np.array(counts) > 0))):
        y = np.repeat(np.arange(len(counts)), sizes)
        arrays |= {f"x_{split}": (CENTRES[y] + rng.normal(size=(len(y), 12))).astype("f"), f"y_{split}": y}
    np.savez(f"{name}.npz", **arrays)
    return f"{name}.npz"


def start(readout, counts, *callbacks, num_tasks=1, **flags):
    settings = {"backbone": MLP([]), "freeze_backbone": True, "buffer": PerClass(2), "readout": readout}
    stream = TaskStream(
        delivery(0, counts), num_tasks, scenario="class", class_order=list(range(len(counts))), seed=0
    )
    # Small batches, so that a class is spread over several additions to the sums.
    return fit(tiny_model(Finetune(), {"epochs": 1, "batch_size": 2}, **settings), stream, *callbacks, **flags)


def grow(number, counts, **model):
    return fit(*extend(str(number - 1), delivery(number, counts), model), RunFolder(str(number)))


@torch.no_grad()
def assert_is_scikit_learns(model, deliveries=1):
    files = [np.load(f"{number}.npz") for number in range(deliveries)]
    x, y = (np.concatenate([file[key] for file in files]) for key in ("x_train", "y_train"))
    features = model.eval().network.features(torch.from_numpy(x)).double()
    if (projection := model.method.fitted["Ridge"].get("projection")) is not None:
        features = (features @ projection.double()).relu()
    theirs = RidgeClassifier(5.0, class_weight="balanced").fit(features, y).decision_function(features)
    assert np.allclose(
        2 * uncalibrated(model)(torch.from_numpy(x)) - 1, theirs, atol=1e-4
    )  # Its targets are -1 and 1.


@pytest.mark.parametrize("counts", [[70, 9, 30, 3], [20, 20, 5, 5], [8, 8, 8, 8]])
def test_it_ends_at_scikit_learns_fit(counts):
    assert_is_scikit_learns(start(Ridge(5.0, 20, "balanced"), counts, num_tasks=2))


def test_classes_may_grow_in_later_deliveries():
    start(Ridge(5.0, class_weight="balanced"), [70, 70, 70], RunFolder("0"))
    assert_is_scikit_learns(grow(1, [9, 0, 0, 5]), 2)
    model = grow(2, [2, 0, 0, 80, 3])
    assert_is_scikit_learns(model, 3)
    rows = [len(x) for name, x in sorted(model.method.states["Ridge"].items()) if name.startswith("root")]
    assert rows == [12, 12, 12, 12, 3]


def test_a_class_whose_own_sum_did_not_fit_cannot_grow(monkeypatch):
    monkeypatch.setattr(balanced_sums, "ROOT_BYTES", 10 * 12 * 8)
    start(Ridge(5.0, class_weight="balanced"), [40, 30, 4], RunFolder("0"))
    assert_is_scikit_learns(grow(1, [0, 0, 3, 20]), 2)
    with pytest.raises(UsageError, match="did not keep"):
        grow(2, [1, 0, 0, 0])


@pytest.mark.parametrize("counts", [[30, 30, 30], [40, 25, 30]])
def test_a_plain_run_keeps_enough_to_be_balanced_later(counts):
    start(Ridge(5.0), counts, RunFolder("0"))
    model = grow(1, [0, 0, 0, 4])
    sums = model.method.states["Ridge"]
    assert len(sums) == 5  # One more matrix, and none for each class.
    view = type("View", (), {"state": sums, "log": print})
    model.method.fitted["Ridge"] = Ridge(5.0, class_weight="balanced").fit(view)
    assert_is_scikit_learns(model, 2)


def test_the_chosen_strength_is_the_best_by_weighted_cross_validation_times_the_mean_squared_weight():
    model = start(Ridge(class_weight="balanced"), [60, 60, 6]).eval()
    x, y = (np.load("0.npz")[key] for key in ("x_train", "y_train"))
    x, weights = model.network.features(torch.from_numpy(x)).double().numpy(), np.where(y == 2, 7, 0.7)
    x, targets = (np.sqrt(weights)[:, None] * (a - weights @ a / len(y)) for a in (x, np.eye(3)[y]))

    def error(strength):
        hat = x @ np.linalg.solve(x.T @ x + strength * np.eye(12), x.T)
        return np.square(targets - hat @ targets).sum() / (len(y) - 1 - hat.trace()) ** 2

    best = float(model.method.fitted["Ridge"]["strength"]) / np.square(weights).mean()
    assert error(best) < min(error(best * 10**step) for step in (-1, -0.25, 0.25, 1))


def test_an_extension_may_switch_to_it():
    start(Ridge(5.0), [40, 25, 30], RunFolder("0"))
    assert_is_scikit_learns(grow(1, [0, 0, 0, 4], readout=Ridge(5.0, class_weight="balanced")), 2)


def test_by_default_a_small_class_is_predicted():
    readouts = Ridge(class_weight=None), Ridge(class_weight="balanced"), Ridge()
    plain, balanced, default = (start(x, [100, 100, 100, 5], num_tasks=4).history.matrix[-1][-1] for x in readouts)
    assert plain < 0.2 and min(balanced, default) > 0.6


@pytest.mark.parametrize("counts", [[40, 6, 14], [20, 20, 20]])
def test_the_default_is_ridge_on_equal_classes_that_share_their_scatter(counts):
    model = start(Ridge(5.0), counts).eval()
    x, y = (np.load("0.npz")[key] for key in ("x_train", "y_train"))
    features = model.network.features(torch.from_numpy(x)).double().numpy()
    means = np.stack([features[y == label].mean(0) for label in range(3)])
    within, between = features - means[y], means - means.mean(0)
    weights = np.linalg.solve(within.T @ within + 20 * between.T @ between + 5 * np.eye(12), 20 * between.T)
    assert np.allclose(
        uncalibrated(model)(torch.from_numpy(x)), (features - means.mean(0)) @ weights + 1 / 3, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_on_a_pretend_gpu(kind):
    gpu = Gpu(kind)
    with gpu.active():
        start(
            Ridge(5.0, class_weight="balanced"), [20, 9, 3, 3], RunFolder("0"), num_tasks=2, **gpu.trainer_flags()
        )
    assert_is_scikit_learns(Classifier.load_from_checkpoint("0/last.ckpt"))


def test_settings():
    for bad in ({"strength": float("inf")}, {"strength": float("nan")}, {"class_weight": "even"}):
        with pytest.raises(UsageError, match=next(iter(bad))):
            Ridge(**bad)
