import pytest
import torch

from cl_replay.metrics import (
    AccuracyMatrix,
    AverageAccuracy,
    BackwardTransfer,
    FinalBackwardTransfer,
    Forgetting,
)


def measure(kind, matrix, sizes=(10, 10, 10)):
    metric = kind(num_tasks=3)
    for after, row in enumerate(matrix):
        for task, accuracy in enumerate(row):
            right = (torch.arange(sizes[task]) < round(accuracy * sizes[task])).long()
            metric.update(right, torch.ones_like(right), task, after)
    return metric.compute()


def test_accuracy_counts_samples_not_classes_or_batches():
    metric = AccuracyMatrix(1)
    for target in torch.tensor([0] * 90 + [1] * 10).split(64):
        metric.update(torch.tensor([[2.0, 1.0]]).expand(len(target), 2), target, task=0, after=0)
    assert metric.compute() == 0.9


def test_acc_weighs_tasks_equally():
    assert measure(AverageAccuracy, [[1.0], [1.0, 0.5]], sizes=(100, 900)) == 0.75


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (AverageAccuracy, 0.7333),
        (BackwardTransfer, -0.2667),
        (FinalBackwardTransfer, -0.25),
        (Forgetting, 0.25),
    ],
)
def test_worked_example(kind, expected):
    assert measure(kind, [[0.9], [0.6, 0.8], [0.5, 0.7, 1]]) == pytest.approx(expected, abs=5e-5)


def test_forgetting_counts_from_the_best_not_the_first():
    assert measure(Forgetting, [[0.5], [0.9, 0.6], [0.6, 0.7, 1]]) == pytest.approx((0.3 - 0.1) / 2)


@pytest.mark.parametrize("kind", [BackwardTransfer, FinalBackwardTransfer, Forgetting])
def test_undefined_after_one_task(kind):
    assert measure(kind, [[0.9]]).isnan()
