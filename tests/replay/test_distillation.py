import copy
import math

import numpy as np
import pytest
import torch
from support import fit, on, same_weights, tiny_model, tiny_stream
from support_avalanche import avalanche
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, Finetune, Joint, Sequential
from cl_replay.errors import UsageError
from cl_replay.replay import Distillation, Reservoir
from cl_replay.replay.objectives import Outputs
from cl_replay.replay.parts.teacher import OldHeads
from cl_replay.training import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_heads_of_unequal_size_agree_with_avalanche():
    heads = [[0, 1, 2], [3, 4]]
    now, before, y = torch.randn(9, 7, requires_grad=True), torch.randn(9, 7), torch.arange(9) % 7
    teacher = OldHeads(torch.tensor([[unit in head for unit in range(7)] for head in heads]))
    ours = Distillation(0.7, 3).loss(
        Outputs(now, y, None, 2, 7, teacher.split(now), {"recorded": teacher.split(before)})
    )

    lwf = avalanche.training.regularization.LearningWithoutForgetting(temperature=3)
    theirs = cross_entropy(now, y) + 0.7 * 9 * sum(lwf._distillation_loss(now, before, h) for h in heads) / 2
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, now)] for loss in (ours, theirs)))


@pytest.mark.parametrize("strategy", [Finetune(), Concurrent(), Sequential()])
@pytest.mark.parametrize(
    ("stream", "old_heads"),
    [
        ({"scenario": "task"}, [[], [[0, 1]], [[0, 1], [2, 3]]]),
        ({"scenario": "class"}, [[], [[0, 1]], [[0, 1, 2, 3]]]),
        ({"scenario": "domain"}, [[], [[0, 1]], [[0, 1]]]),
    ],
)
def test_each_steps_loss_equals_that_with_a_frozen_copy_as_teacher(npz, strategy, stream, old_heads):
    teachers, expected, losses = {}, [], []

    def by_hand(module, batch, _):
        task, student = module.cursor.task, copy.deepcopy(module.network)
        teacher = teachers.setdefault(task, copy.deepcopy(student).eval())
        now, before = (net.heads(net.features(batch.x)) / 2 for net in (student, teacher))
        answers = [(before[:, head].softmax(1), now[:, head].softmax(1)) for head in old_heads[task]]
        divergences = [(p * (p / q).log()).sum(1).mean().item() for p, q in answers]
        entropy = cross_entropy(student(batch.x, batch.task), batch.y).item()
        expected.append(entropy + 1.5 * 4 * np.mean(divergences or [0]))

    fit(
        tiny_model(strategy, objective=Distillation(1.5), buffer=Reservoir(14)),
        tiny_stream(npz, **stream),
        on("on_train_batch_start", by_hand),
        on("on_train_batch_end", lambda _, outputs, *rest: losses.append(outputs["loss"].item())),
        precision="64-true",
    )
    assert len(teachers) == 3
    assert losses == pytest.approx(expected, abs=1e-9)


def test_old_heads_learn_even_without_replay_and_future_heads_wait(npz):
    heads = {}
    note = on("on_train_epoch_start", lambda m: heads.setdefault(m.cursor.task, m.network.heads.weight.clone()))
    fit(tiny_model(Finetune(), objective=Distillation()), tiny_stream(npz), note)
    assert (heads[1] != heads[2]).any(1).tolist() == [True] * 4 + [False] * 2


def test_a_resume_inside_a_task_keeps_the_recorded_answers(npz):
    def run(*callbacks, **flags):
        return fit(tiny_model(objective=Distillation()), tiny_stream(npz, augment=True), *callbacks, **flags)

    cursor = run(RunFolder("run"), max_steps=10).cursor
    assert (cursor.task, cursor.stage, cursor.epoch) == (1, 0, 1)
    assert same_weights(run(ckpt_path="run/last.ckpt"), run())


def test_heads_that_were_never_trained_are_not_distilled(npz):
    runs = (fit(tiny_model(Joint(), **own), tiny_stream(npz)) for own in ({}, {"objective": Distillation()}))
    assert same_weights(*runs)


def test_an_empty_memory_is_no_obstacle(npz):
    def run(strategy):
        model = tiny_model(strategy, objective=Distillation(), buffer=Reservoir(0))
        return fit(model, tiny_stream(npz))

    assert same_weights(run(Concurrent()), run(Finetune()))


@pytest.mark.parametrize("setting", [{"weight": -1}, {"weight": math.nan}, {"temperature": 0}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(UsageError, match=f"{next(iter(setting))} must be"):
        Distillation(**setting)
