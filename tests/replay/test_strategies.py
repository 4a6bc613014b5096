import pytest
import torch
from support import run_python

from cl_replay import Concurrent, Context, Finetune, Hybrid, Plan, RandomSplit, Sequential, Strategy
from cl_replay.errors import UsageError
from cl_replay.replay import (
    FeatureDistance,
    GivenDissimilar,
    GradientCosine,
    LeastSimilarFirst,
    NewestFirst,
    Probe,
    RandomOrder,
)
from cl_replay.replay.plan import make_plan


class Gradients(Probe):
    """Cosines with task 3: 0.6, -0.6, -0.8."""

    def gradient(self, task):
        return torch.tensor([[3.0, 4], [-3e-12, 4e-12], [-4, 3], [2, 0]])[task]


def stages(strategy, sizes=(5, 5, 5, 50), seed=0):
    return make_plan(strategy, Context(sizes, Gradients(), seed)).stages


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (Finetune(), [[3]]),
        (Concurrent(), [[3, 0, 1, 2]]),
        (Sequential(), [[3], [0], [1], [2]]),
        (Sequential(NewestFirst()), [[3], [2], [1], [0]]),
        (Hybrid(GivenDissimilar([1])), [[3, 0, 2], [1]]),
        (Hybrid(), [[3, 0], [1], [2]]),
        (Hybrid(order=LeastSimilarFirst()), [[3, 0], [2], [1]]),
        (Hybrid(threshold=-0.7), [[3, 0, 1], [2]]),
        (Hybrid(threshold=1, max_reviews=1), [[3, 0, 1], [2]]),
        (Hybrid(max_reviews=0), [[3, 0, 1, 2]]),
        (Hybrid(at_tasks=[2]), [[3, 0, 1, 2]]),
        (Hybrid(at_tasks=[3]), [[3, 0], [1], [2]]),
    ],
)
def test_plans(strategy, expected):
    assert stages(strategy) == expected
    assert stages(strategy, sizes=[50]) == [[0]]


def test_scores_are_recorded_with_the_plan():
    plan = make_plan(Hybrid(GradientCosine()), Context([5, 5, 5, 50], Gradients()))
    assert plan.scores == {"GradientCosine": pytest.approx({0: 0.6, 1: -0.6, 2: -0.8})}
    assert plan.reason == "2 of 3 old tasks scored below 0"


@pytest.mark.parametrize(("settings", "reviews"), [({}, 2), ({"max_reviews": 1}, 1), ({"threshold": -0.9}, 0)])
def test_a_random_split_reviews_as_many_tasks_as_hybrid_and_favours_none(settings, reviews):
    plans = [stages(RandomSplit(**settings), seed=seed) for seed in range(150)]
    assert all(len(plan) == 1 + reviews and sorted(t for s in plan for t in s) == [0, 1, 2, 3] for plan in plans)
    for task in range(3):
        assert sum([task] in plan for plan in plans) == pytest.approx(50 * reviews, abs=18)
    assert plans[7] == stages(RandomSplit(**settings), seed=7)


def test_feature_distance_by_hand():
    class Features(Probe):
        def features(self, task):
            return torch.tensor([[[1.0], [7.0]], [[0.0], [2.0]], [[0.0], [2.0]]])[task]

    # Means 4 and 1, deviations 3 and 1: (3^2 + 2^2) / ((9 + 1) / 2).
    assert FeatureDistance().scores(Features(), 2, [0, 1]) == pytest.approx([-2.6, 0])


def test_random_order_follows_the_seed():
    orders = [stages(Sequential(RandomOrder()), [1] * 8, seed) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2][1:]) == [[task] for task in range(7)]


class Fixed(Strategy):
    def __init__(self, answer):
        self.answer = answer

    def plan(self, context):
        return self.answer


def test_tasks_without_memory_are_skipped():
    assert stages(Fixed(Plan([[3, 1], [1], [2]])), sizes=(5, 0, 5, 50)) == [[3], [2]]
    assert stages(Hybrid(), sizes=(5, 0, 5, 50)) == [[3, 0], [2]]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Plan([[3, 4]]), "only tasks 0 to 3"),
        (Plan([[3, -1]]), "only tasks 0 to 3"),
        (Plan([[3, 0, 0]]), "each once"),
        (Plan([[0]]), "no stage trains the new task"),
        (Plan([3, 0]), "must return a Plan"),
        (None, "must return a Plan"),
    ],
)
def test_bad_plans_are_refused(answer, message):
    with pytest.raises(UsageError, match=message):
        stages(Fixed(answer))


@pytest.mark.slow  # import-linter checks the same.
def test_strategies_work_without_the_frameworks():
    out, _ = run_python(
        "-c",
        """
import sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "avalanche", "wandb", "torchvision"]))
from cl_replay import Concurrent, Context, Finetune, Hybrid, Sequential
from cl_replay.replay import GivenDissimilar
print(Hybrid(GivenDissimilar([1])).plan(Context([5, 5, 5, 50])).stages)
""",
    )
    assert out.strip() == "[[3, 0, 2], [1]]"
