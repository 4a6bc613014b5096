"""Networks that change shape between tasks, and backbones that are told the task."""

import copy
import runpy

import numpy as np
import pytest
import torch
from support import (
    EXAMPLES,
    LOOPBACK,
    Killed,
    TinyNet,
    cli,
    dump,
    fit,
    kill_at,
    on,
    outcome,
    quiet_trainer,
    results,
    run_python,
    same_weights,
    saved_classes,
    tiny_model,
    tiny_stream,
    weights,
)
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, Finetune
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.inference.export import export
from cl_replay.replay import (
    EWC,
    SI,
    CrossEntropy,
    DynamicExpansion,
    FeatureDistillation,
    LiveDistillation,
    Penalty,
    Update,
    WeightAverage,
)
from cl_replay.training import Classifier, RunFolder, extend

ADAPTERS = runpy.run_path(str(EXAMPLES / "task_adapters.py"))


def growing(*others, **settings):
    return tiny_model(Concurrent(), **{"objective": [DynamicExpansion(), *others], **settings})


def classes(npz):
    return tiny_stream(npz, scenario="class")


def adapted():
    return tiny_model(Finetune(), backbone=ADAPTERS["Adapted"](8), update=ADAPTERS["AddAdapter"](2))


def test_each_task_adds_a_branch_that_starts_as_the_last_and_then_stays_as_it_is(npz):
    starts, x = [], torch.full((2, 3, 8, 8), 100, dtype=torch.uint8)

    def note(module):
        if not module.cursor.epoch:
            starts.append((weights(module.network.backbone[-1]), module.network.heads.weight.clone()))

    model = fit(growing(), classes(npz), on("on_train_epoch_start", note))
    branches = model.network.backbone
    assert len(branches) == 3 and model.network.features(x).shape == (2, 36)
    for task in (1, 2):
        branch, head = starts[task]
        assert same_weights(branch, branches[task - 1]) and not same_weights(branch, branches[task])
        assert head[: 2 * task, :-12].all() and not head[:, -12:].any()


def test_the_auxiliary_loss_is_that_of_the_new_classes_and_one_for_all_old(npz):
    pairs = []

    class Check(Penalty):
        def penalty(self, batch):
            if batch.task == 2:
                auxiliary = batch.step.network.parts["objective 0"]
                logits = auxiliary(batch.features[:, 24:])[:, [0, 5, 6]]
                batch.step.module = auxiliary
                pairs.append(
                    (DynamicExpansion(2).penalty(batch), 2 * cross_entropy(logits, (batch.y - 3).clamp(0)))
                )
            return 0.0

    fit(growing(Check()), classes(npz))
    torch.testing.assert_close(*map(torch.stack, zip(*pairs, strict=True)))


@pytest.mark.counts_flops
def test_a_frozen_branch_costs_its_forward_pass_alone(npz):
    def flops(objective):
        model = tiny_model(Finetune(), objective=objective, reestimate_batch_norm=False)
        return fit(model, classes(npz)).history.train_flops

    rows, convolution, head, auxiliary = 2 * 40, 2 * 192 * 12, 3 * 2 * 12 * 6, 3 * 2 * 12 * 7
    # Tasks 1 and 2 have one and two frozen branches, whose features widen the head.
    more = rows * (3 * (convolution + head) + 2 * auxiliary)
    more += 2 * (1 + 2 + 3) * convolution  # Two samples show the width after each expansion.
    assert flops(DynamicExpansion()) - flops(CrossEntropy()) == more


@pytest.mark.parametrize(
    "others", [[LiveDistillation()], [EWC(1), SI()]], ids=["with a teacher", "with states for each weight"]
)
def test_a_growing_run_resumes_exactly(npz, others):
    def run(*callbacks, **flags):
        model = growing(*others, update=WeightAverage(0.5), learning={"keep_optimizer_state": True})
        return fit(model, classes(npz), *callbacks, **flags)

    run(RunFolder("whole"))
    for step, checkpoint in ((7, None), (10, "broken/last.ckpt"), (17, "broken/last.ckpt")):
        with pytest.raises(Killed):
            run(RunFolder("broken"), kill_at(step), ckpt_path=checkpoint)
    run(RunFolder(), ckpt_path="broken/last.ckpt")
    assert outcome("broken") == outcome("whole")


def test_a_grown_run_loads_forks_and_exports(npz):
    model = fit(growing(), stream := classes(npz), RunFolder("run", keep_task_checkpoints=True)).eval()
    x = stream.test[0].x
    loaded = Classifier.load_from_checkpoint("run/last.ckpt")
    export(loaded, "model.pt2")
    assert torch.equal(loaded(x), model(x))
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), model(x))

    assert same_weights(fit(growing(), classes(npz), ckpt_path="run/task-1.ckpt"), model)
    [earlier] = quiet_trainer().test(model, datamodule=stream, ckpt_path="run/task-1.ckpt", verbose=False)
    assert len(model.network.backbone) == 2
    assert earlier["test/acc"] == pytest.approx(np.mean(results("run")["matrix"][1][:2]))


def test_an_extension_adds_its_branch_to_the_earlier_ones(npz):
    stream = TaskStream(saved_classes(npz, 0, 1, 2, 3), num_tasks=2, scenario="class")
    before = fit(growing(), stream, RunFolder("first")).network.backbone
    after = fit(*extend("first", saved_classes(npz, 4, 5)), RunFolder("second")).network.backbone
    assert len(after) == 3 and all(map(same_weights, before, after))
    assert same_weights(Classifier.load_from_checkpoint("second/last.ckpt").network.backbone, after)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        ["--model.objective=DynamicExpansion", "--model.backbone.batch_norm=false", "--data.scenario=class"],
        ["--model.backbone=task_adapters.Adapted", "--model.update=task_adapters.AddAdapter"],
    ],
)
def test_two_processes_grow_the_network_that_one_does(config, own, monkeypatch, tmp_path):
    (tmp_path / "task_adapters.py").write_text((EXAMPLES / "task_adapters.py").read_text())
    flags = [
        "fit",
        "--config",
        config,
        *own,
        "--model.replay=ReviewForgotten",
        "--model.replay.checks=2",
        "--trainer.precision=64-true",
    ]
    run_python("-m", "cl_replay", *flags, "--trainer.devices=2", "--run_dir=two", *dump("two"), env=LOOPBACK)
    cli(*flags, "--run_dir=one", *dump("one"))
    one, first, second = (torch.load(f"{name}.pt")["weights"] for name in ("one-0", "two-0", "two-1"))
    assert same_weights(first, second)
    torch.testing.assert_close(first, one, atol=1e-6, rtol=0)


def test_a_layer_that_is_added_inside_a_frozen_one_is_trained_whole_and_a_frozen_copy_not_at_all(npz):
    class Add(Update):
        def expand(self, network, task):
            if task == 1:
                network.backbone.append(nn.BatchNorm1d(12))
                network.freeze(network.backbone)
                network.backbone.append(nn.BatchNorm1d(12))
            if task == 2:
                network.backbone.append(copy.deepcopy(network.backbone[-2]))

    *_, frozen, trained, copied = fit(tiny_model(Finetune(), update=Add()), tiny_stream(npz)).network.backbone
    assert trained.running_mean.any() and trained.bias.any()
    assert same_weights(frozen, nn.BatchNorm1d(12)) and same_weights(copied, frozen)


def test_a_backbone_that_expand_returns_is_refused(npz):
    class Wrap(Update):
        def expand(self, network, task):
            return nn.Sequential(network.backbone, nn.Linear(12, 12))

    with pytest.raises(UsageError, match="assign network"):
        fit(tiny_model(update=Wrap()), tiny_stream(npz))


def test_a_change_of_shape_in_another_hook_is_refused(npz):
    class Grow(Update):
        def before_task(self, view):
            view.network.backbone.append(nn.Linear(12, 12))

    with pytest.raises(UsageError, match=r"Grow.before_task.*expand"):
        fit(tiny_model(update=Grow()), tiny_stream(npz))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": [DynamicExpansion(), FeatureDistillation()]}, "FeatureDistillation"),
        ({"objective": DynamicExpansion(), "freeze_backbone": True}, "freeze_backbone"),
        ({"update": ADAPTERS["AddAdapter"](), "freeze_backbone": True}, "freeze in expand"),
    ],
)
def test_what_needs_the_features_to_stay_is_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        tiny_model(Concurrent(), **settings)


def test_with_an_adapter_for_each_task_nothing_is_forgotten_and_each_is_exported(npz):
    model = fit(adapted(), stream := tiny_stream(npz), RunFolder("run")).eval()
    assert model.metrics()["bwt"] == 0
    net, heads, x = model.network.backbone, model.network.heads, stream.test[1].x
    z = model.network.normalize(x).flatten(1)
    expected = heads((net.shared(z) + net.adapters[1](z)).relu())[:, 2:4]
    assert net.adapters[1][1].weight.any()
    export(model, "model.pt2", task=1)
    torch.testing.assert_close([model(x, 1), torch.export.load("model.pt2").module()(x)], [expected, expected])


def test_under_a_shared_head_a_backbone_learns_the_task_only_in_training(npz):
    told = set()

    class Spy(TinyNet):
        def build(self, shape):
            inner = super().build(shape)

            class Net(nn.Sequential):
                takes_task = True

                def forward(self, x, task):
                    told.add((self.training, None if task is None else len(task) == len(x)))
                    return super().forward(x)

            return Net(inner)

    fit(tiny_model(backbone=Spy()), classes(npz))
    assert told == {(True, True), (False, None)}
