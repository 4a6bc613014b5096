"""Methods on streams whose classes repeat or are rare, and parts that change a batch's size."""

import numpy as np
import pytest
import torch
from support import fit, on, tiny_model, tiny_stream, write_rows
from torch import nn

from cl_replay import Concurrent, Finetune, replay
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import MLP, Cosine, Linear

OBJECTIVES = ["BalancedSoftmax", "BiC", "BlendedDistillation", "DERPlusPlus", "Distillation", "DynamicExpansion"]
OBJECTIVES += ["ERACE", "EWC", "FeatureDistillation", "LiveDistillation", "LUCIR", "Mixup", "SI", "WA"]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_a_task_that_has_no_new_class(name):
    rng = np.random.default_rng(0)
    rows = [
        {"site": f"site{task}", "label": "ab"[label], "where": task + rng.normal(0, 0.1)}
        | {"look": (label ^ task) + rng.normal(0, 0.1)}
        for task in (0, 1)
        for label in [0, 1] * 50
    ]
    stream = TaskStream(write_rows("rows.csv", rows), label="label", task_by="site")
    # At their default weight, these two hold the old answers, which the new task contradicts.
    options = {"weight": 0.1} if name in ("Distillation", "LiveDistillation") else {}
    settings = {"objective": getattr(replay, name)(**options), "head": Cosine() if name == "LUCIR" else Linear()}
    model = tiny_model(Concurrent(), {"epochs": 12, "decay_at": (10,)}, backbone=MLP([32]), **settings)
    assert fit(model, stream).history.matrix[1][1] > 0.8


def test_bic_holds_out_no_sample_of_a_class_that_has_only_one():
    train, test, held = np.repeat(range(4), [40, 40, 40, 1]), np.repeat(range(4), 5), []
    x_train, x_test = (4 * np.eye(4)[y] + np.random.default_rng(0).normal(size=(len(y), 4)) for y in (train, test))
    np.savez("tail.npz", x_train=x_train, y_train=train, x_test=x_test, y_test=test)
    stream = TaskStream("tail.npz", num_tasks=2, scenario="class", class_order=[0, 1, 2, 3])
    model = tiny_model(Concurrent(), backbone=MLP([8]), objective=replay.BiC(), buffer=replay.PerClass(20))

    def note(module):
        held.append([stream.labels(task)[rows].tolist() for task, rows in module.method.held_out.items()])

    fit(model, stream, on("on_train_epoch_start", note))
    assert held[-1] == [[0, 0, 1, 1], [2, 2]]


class Invent(replay.Update):
    """Adds two rows, as generative replay does."""

    def __init__(self, fields=("x", "y", "task", "replayed")):
        self.fields = fields

    def change_batch(self, batch, step):
        return batch.replace(**{name: torch.cat([x := getattr(batch, name), x[:2]]) for name in self.fields})


def test_rows_that_a_part_adds_are_counted_and_have_no_stored_logits(npz):
    blanks = []

    class Spy(replay.DERPlusPlus):
        def loss(self, batch):
            blanks.extend(batch.columns["stored"][-2:].isinf().all(1) if batch.task else ())
            return super().loss(batch)

    model = fit(tiny_model(Concurrent(), objective=Spy(), update=Invent()), tiny_stream(npz))
    assert model.history.samples_trained == 2 * (40 + 48 + 56) + 2 * model.global_step and blanks and all(blanks)
    with pytest.raises(UsageError, match=r"Invent.change_batch.*number of rows"):
        fit(tiny_model(update=Invent(["x", "y"])), tiny_stream(npz))


def test_a_buffer_can_keep_to_a_budget_of_bytes(npz):
    class Budget(replay.Buffer):
        def choose(self, offer):
            each = 8000 // offer.probe.sample_bytes() // (offer.task + 1)
            return [rows[:each] for rows in (*offer.kept, torch.arange(40))]

    model = fit(tiny_model(Concurrent(), buffer=Budget(), objective=replay.DERPlusPlus()), tiny_stream(npz))
    assert model.memory_bytes() == 36 * (192 + 6 * 4) and model.memory_bytes() <= 8000


def test_a_layer_inside_a_frozen_one_can_be_unfrozen(npz):
    seen = {}

    class Thaw(replay.Update):
        def before_task(self, view):
            network, backbone = view.network, view.network.backbone
            if view.task == 1:
                network.freeze(backbone)
                network.unfreeze(backbone[1])
            if view.task == 2:
                network.freeze(backbone)

    def note(module, *_):
        layers = module.network.backbone[:2]
        assert isinstance(layers[1], nn.BatchNorm2d)
        seen[module.cursor.task] = [(layer.weight.requires_grad, layer.training) for layer in layers]

    fit(tiny_model(Finetune(), update=Thaw()), tiny_stream(npz), on("on_train_batch_start", note))
    on_, off = (True, True), (False, False)
    assert seen == {0: [on_, on_], 1: [off, on_], 2: [off, off]}
