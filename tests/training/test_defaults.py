"""Settings that nobody has changed give a sound result."""

import numpy as np
import pytest
import torch
from support import fit, on, tiny_model, tiny_stream, weights

from cl_replay import Concurrent, Finetune
from cl_replay.data import TaskStream
from cl_replay.models import MLP, ResNet18
from cl_replay.replay import AGEM, OnlineReservoir, Recipe, Update
from cl_replay.training import Classifier


def test_a_short_run_is_not_spoilt_by_batch_norms_lag():
    rng, y = np.random.default_rng(0), np.arange(160) % 4
    x = rng.integers(0, 128, (4, 3, 8, 8))[y] + rng.integers(0, 128, (160, 3, 8, 8))
    np.savez("noise.npz", x=x.astype(np.uint8), y=y)

    def accuracy(**settings):
        model = Classifier(backbone=ResNet18(width=8), learning=Recipe(epochs=8), seed=0, **settings)
        return fit(model, TaskStream("noise.npz", 1, seed=0)).metrics()["acc"]

    assert accuracy(reestimate_batch_norm=False) < 0.6 < 0.9 < accuracy()


def activations(model, rows):
    return model.network.backbone[0](model.network.normalize(model.stream.train.x[rows])).flatten(1)


def test_the_statistics_after_a_short_stage_are_those_of_its_samples(npz):
    model = fit(tiny_model(learning={"batch_size": 120}), tiny_stream(npz, num_tasks=1))
    norm, found = model.network.backbone[1], activations(model, slice(None))
    torch.testing.assert_close((norm.running_mean, norm.running_var), (found.mean(0), found.var(0)))
    assert norm.momentum == 0.1


def test_an_online_learner_estimates_them_from_its_memory_alone(npz):
    model = fit(tiny_model(Concurrent(), buffer=OnlineReservoir(9)), tiny_stream(npz, num_tasks=1))
    expected = activations(model, model.memory.kept[0]).mean(0)
    torch.testing.assert_close(model.network.backbone[1].running_mean, expected)


def test_a_long_stage_keeps_its_running_statistics(npz):
    model = fit(tiny_model(learning={"batch_size": 2, "lr": 0.001}), tiny_stream(npz, num_tasks=1))
    assert model.network.backbone[1].num_batches_tracked == 120


@pytest.mark.parametrize("reestimate", [None, True])
def test_a_frozen_layer_keeps_its_statistics(npz, reestimate):
    class Freezes(Update):
        def before_task(self, view):
            view.network.freeze(view.network.backbone[1])

    model = fit(tiny_model(update=Freezes(), reestimate_batch_norm=reestimate), tiny_stream(npz, num_tasks=1))
    assert not model.network.backbone[1].running_mean.any()


@pytest.mark.parametrize(("recipe", "projects"), [({}, "step"), ({}, "gradient"), ({"optimizer": "Adam"}, "step")])
def test_no_agem_step_goes_up_the_memorys_loss_whatever_the_optimizer(npz, recipe, projects):
    def before(module, *_):
        if module.cursor.task:
            step = module.steps.of_part["update 0"]
            starts.append((step.gradient(step.draw(99)), weights(module.network)))

    def after(module, *_):
        if module.cursor.task:
            (slope, start), now = starts[-1], module.network.named_parameters()
            rises.append(sum((g * (x - start[name])).sum() for g, (name, x) in zip(slope, now, strict=True)).item())

    starts, rises = [], []
    model = tiny_model(Finetune(), recipe, backbone=MLP([8]), update=AGEM(projects=projects))
    fit(
        model,
        tiny_stream(npz, scenario="class"),
        on("on_train_batch_start", before),
        on("on_train_batch_end", after),
    )
    assert (max(rises) < 1e-5) == (projects == "step")
