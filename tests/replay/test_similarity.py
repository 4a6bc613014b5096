"""The measures that look inside a network: textures, and the gradient under a fitted head."""

import copy

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import fit, on, same_weights, tiny_model, tiny_stream
from torch import nn

from cl_replay import Concurrent, Hybrid, ReplayLoop, Sequential
from cl_replay.errors import UsageError
from cl_replay.linear import simulate
from cl_replay.models import MLP, ResNet18
from cl_replay.models.head_fitting import PENALTY, fitted_outputs
from cl_replay.replay import GradientCosine, LeastSimilarFirst, Probe, TaskBalanced, TextureDistance
from cl_replay.replay.similarity.probe import NetworkProbe

ONCE = {"epochs": 1}


def test_texture_distance_by_hand():
    class Textures(Probe):
        def textures(self, task):
            return torch.tensor([[[1.0, 0, 5], [7, 200, 5]], [[0, 0, 5], [2, 200, 5]]])[task]

    # The first filter has means 4 and 1 and deviations 3 and 1; the others agree, whatever their scale.
    assert TextureDistance().scores(Textures(), 1, [0]) == pytest.approx([-(9 + 4) / 5 / 3])


def test_textures_are_taken_before_an_in_place_activation():
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.ReLU(inplace=True), nn.Conv2d(1, 4, 1))
    nn.init.constant_(model[0].weight, 2)
    images = torch.tensor([[[[-1.0, 1], [1, -1]]], [[[3, 3], [3, 3]]]])
    probe = NetworkProbe(model, [], lambda _: images.split(1), None, model)
    assert probe.textures(0).tolist() == [[2], [0]]


def test_the_default_reviews_a_blurred_task_of_a_convolutional_network(npz):
    def run(strategy):
        stream = tiny_stream(npz, corruptions={1: ["gaussian_blur:5"]})
        return fit(tiny_model(strategy, ONCE, ONCE, backbone=ResNet18(width=2)), stream)

    plan = run(Hybrid(max_reviews=1)).history.plans[2]
    assert (plan["stages"], list(plan["scores"])) == ([[2, 0], [1]], ["TextureDistance"])
    assert plan["reason"].count("below -0.3") == 1


def test_measuring_textures_leaves_training_alone(npz):
    convolutional = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    first, second = (
        fit(tiny_model(each, ONCE, backbone=copy.deepcopy(convolutional)), tiny_stream(npz, num_tasks=2))
        for each in (Hybrid(TextureDistance(), max_reviews=0), Concurrent())
    )
    assert same_weights(first, second)


def test_other_networks_have_no_textures(npz):
    plan = fit(tiny_model(Hybrid(), ONCE, ONCE, backbone=MLP([8])), tiny_stream(npz)).history.plans[2]
    assert list(plan["scores"]) == ["GradientCosine"]
    with pytest.raises(UsageError, match="needs a convolutional network"):
        fit(tiny_model(Hybrid(TextureDistance()), ONCE, backbone=MLP([8])), tiny_stream(npz))


def test_linear_tasks_have_no_textures():
    with pytest.raises(UsageError, match="no textures to compare"):
        simulate(Hybrid(TextureDistance()), TaskBalanced(24), trials=2)


@pytest.mark.parametrize(
    ("strategy", "stages"), [(Hybrid(), [[2, 0], [1]]), (Sequential(LeastSimilarFirst()), [[2], [1], [0]])]
)
def test_the_default_finds_textures_in_a_users_own_model(strategy, stages):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 2))
    loop = ReplayLoop(strategy, model=model, loss=lambda b: nn.functional.cross_entropy(model(b[0]), b[1]))
    for contrast in (1, 0.1, 1):
        list(loop.stages([(contrast * torch.randn(1, 8, 8), i % 2) for i in range(100)]))
    assert loop.plans[2].stages == stages


def test_the_fitted_head_is_scikit_learns_logistic_regression():
    y, head = torch.arange(60) % 3, nn.Linear(4, 5)
    features, before = torch.randn(60, 4) + y[:, None], copy.deepcopy(head)
    theirs = LogisticRegression(C=1 / (2 * PENALTY * 60), tol=1e-10).fit(features.double(), y)
    with fitted_outputs(head, torch.tensor([2, 3, 4]), features, y + 2, (torch.arange(5) < 2).expand(60, 5)):
        ours = head(features)[:, 2:].softmax(1).detach()
        assert torch.equal(head.weight[:2], before.weight[:2])
    assert ours.numpy() == pytest.approx(theirs.predict_proba(features.double()), abs=1e-3)
    assert same_weights(head, before)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_a_fitted_head_makes_the_cosine_independent_of_the_random_one(npz, scenario):
    def scores(similarity, shift):
        def move_the_last_head(module):
            module.network.heads.weight.data[4] += shift

        model = tiny_model(Hybrid(similarity, max_reviews=0), ONCE)
        fit(model, tiny_stream(npz, scenario=scenario, num_tasks=2), on("on_fit_start", move_the_last_head))
        return model.history.plans[1]["scores"]["GradientCosine"]

    assert scores(GradientCosine(fit_new_head=True), 0) == scores(GradientCosine(fit_new_head=True), 1)
    assert scores(GradientCosine(), 0) != pytest.approx(scores(GradientCosine(), 1), abs=0.01)


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_fitting_a_head_leaves_training_alone(npz, scenario):
    strategies = Concurrent(), Hybrid(GradientCosine(fit_new_head=True), max_reviews=0)
    assert same_weights(
        *(fit(tiny_model(each, ONCE), tiny_stream(npz, scenario=scenario, num_tasks=2)) for each in strategies)
    )


def test_a_head_that_we_did_not_build_cannot_be_fitted():
    with pytest.raises(UsageError, match="fit_new_head needs a Classifier"):
        GradientCosine(fit_new_head=True).scores(Probe(), 1, [0])
