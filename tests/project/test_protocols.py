"""The pieces of published protocols, and a few steps of their presets against plain loops."""

import copy

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import top_k_accuracy_score
from support import ROOT, cli, fit, on, results, same_weights, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.flop_counter import FlopCounterMode

from cl_replay import BalancedReview, Concurrent, Finetune, Joint, Sequential, replay
from cl_replay.cli.parser import StreamCLI
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import MLP, ResNet7, ResNet18, ResNet32
from cl_replay.replay import Recipe
from cl_replay.results.metric_table import incremental_pooled_accuracy
from cl_replay.training import Classifier, RunFolder

pytestmark = pytest.mark.counts_flops


def preset(name, *flags):
    parsed = StreamCLI("fit", "", [f"--config={name}", *flags])
    return parsed.build("model"), parsed.build("data")


def test_resnet32_has_the_published_size():
    network = nn.Sequential(ResNet32().build([3, 32, 32]), nn.Linear(64, 10)).eval()
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 32, 32))
    assert round(sum(each.numel() for each in network.parameters()), -4) == 460_000
    assert round(counter.get_total_flops() / 2, -6) == 69_000_000
    assert sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in network.modules()) == 32


@pytest.mark.parametrize(("stem", "kernel"), [(None, 16), ("3x3-pool", 9)])
def test_resnet7s_size_by_hand(stem, kernel):
    network = ResNet7((2, 3, 5), 7, stem).build([3, 8, 8])
    convolutions = 3 * 2 * kernel + (2 * 3 + 3 * 3 + 3 * 5 + 5 * 5) * 9 + 5 * 7
    assert sum(each.numel() for each in network.parameters()) == convolutions + 2 * (2 + 3 + 3 + 5 + 5 + 7)
    assert network(torch.zeros(2, 3, 8, 8)).shape == (2, 7)
    with pytest.raises(UsageError, match="8 x 8 or more"):
        ResNet7().build([3, 7, 32])


@pytest.mark.parametrize("stem", [None, "3x3-pool"])
def test_resnet7s_features_are_the_means_of_maps_an_eighth_as_wide(stem):
    network, x = ResNet7((2, 3, 5), 7, stem).build([3, 16, 32]), torch.randn(2, 3, 16, 32)
    maps = network[:-1](x)
    assert maps.shape == (2, 7, 2, 4)
    torch.testing.assert_close(network(x), nn.AdaptiveAvgPool2d(1)(maps).flatten(1))


@pytest.mark.parametrize("name", ["cifar100-b0", "cifar100-b0-expand"])
def test_our_presets_have_pycils_tasks_and_memory(name):
    (ours, stream), (theirs, published) = preset(name), preset("pycil-wa")
    assert (stream.split.class_order, stream.split.classes_per_task) == (
        published.split.class_order,
        published.split.classes_per_task,
    )
    assert (stream.scenario, vars(ours.buffer)) == ("class", vars(theirs.buffer))


@pytest.mark.parametrize("name", ["pycil-replay", "pycil-icarl", "pycil-wa"])
def test_the_presets_have_pycils_class_order_and_b50_is_one_flag_away(name):
    order = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())["data"]["class_order"]
    assert order == np.random.RandomState(1993).permutation(100).tolist() and order[:3] == [68, 56, 78]
    model, stream = preset(name, "--config=pycil-b50")
    assert (stream.split.classes_per_task[:2], model.buffer.per_class, model.first_task.epochs) == (
        [50, 10],
        20,
        200,
    )


@pytest.mark.parametrize("name", ["icarl", "wa"])
def test_a_few_steps_of_a_pycil_preset_equal_a_plain_loop(name):
    rng = np.random.default_rng(0)
    np.savez("few.npz", x=rng.integers(0, 256, (24, 3, 32, 32), dtype=np.uint8), y=np.arange(24) % 6)
    flags = ["--data.source=few.npz", "--data.class_order=[0, 1, 2, 3, 4, 5]", "--data.classes_per_task=[2, 2, 2]"]
    flags += [
        f"--model.{kind}.{flag}" for kind in ("first_task", "learning") for flag in ("epochs=2", "decay_at=[1]")
    ]
    model, stream = preset(
        f"pycil-{name}", *flags, "--model.buffer.capacity=6", "--model.reestimate_batch_norm=false"
    )
    start, batches = [], []
    fit(
        model,
        stream,
        on("on_fit_start", lambda module: start.append(copy.deepcopy(module.network))),
        on("on_train_batch_start", lambda module, batch, _: batches.append(batch)),
        precision="64-true",
    )
    backbone, weight, bias = start[0].backbone, *(x.detach() for x in start[0].heads.parameters())
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in ([0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]))
    teacher, steps = None, iter(batches)
    for old in (0, 2, 4):
        head = nn.Linear(64, old + 2).double()
        head.load_state_dict({"weight": weight[: old + 2], "bias": bias[: old + 2]})
        network = nn.Sequential(backbone, head).train()
        optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=2e-4 if old else 5e-4)
        for optimizer.param_groups[0]["lr"] in (0.1, 0.01):
            x, y, *_ = next(steps)
            x = (x.double() - (255 * mean.double()).float()) / (255 * std.double()).float()
            loss = cross_entropy(logits := network(x), y)
            if teacher:
                soft = -((teacher(x) / 2).softmax(1) * (logits[:, :old] / 2).log_softmax(1)).sum() / len(y)
                share = old / (old + 2)
                loss = loss + soft if name == "icarl" else (1 - share) * loss + share * soft
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if name == "wa" and old:
            norms = head.weight.data.norm(dim=1)
            head.weight.data[old:] *= norms[:old].mean() / norms[old:].mean()
        weight[: old + 2], bias[: old + 2] = head.weight.data, head.bias.data
        teacher = copy.deepcopy(network).eval().requires_grad_(False)
    assert next(steps, None) is None
    ours = [model.network.backbone.state_dict(), model.network.heads.weight, model.network.heads.bias]
    torch.testing.assert_close(ours, [backbone.state_dict(), weight, bias], atol=1e-6, rtol=1e-6)


def test_the_contrastive_loss_by_hand(npz):
    stream, gaps = tiny_stream(npz, scenario="class", augment=True), []

    class Watched(replay.SupervisedContrastive):
        def loss(self, batch):
            raw = stream.train.x[batch.ids]
            assert not torch.equal(raw, batch.inputs)
            points = normalize(batch.step.module(batch.step.network.features(torch.cat([raw, batch.inputs]))))
            scores, y, terms = (points @ points.T / 0.1).exp(), batch.y.repeat(2), []
            for i in range(len(y)):
                others = torch.arange(len(y)) != i
                terms.append(-(scores[i, others & (y == y[i])] / scores[i, others].sum()).log().mean())
            gaps.append(abs((loss := super().loss(batch)) - torch.stack(terms).mean()))
            return loss

    settings = {"backbone": MLP([8]), "buffer": replay.OnlineReservoir(9), "readout": replay.NearestMean()}
    fit(tiny_model(BalancedReview(), {"epochs": 1}, objective=Watched(), **settings), stream)
    assert len(gaps) > 9 and max(gaps) < 1e-4
    with pytest.raises(UsageError, match=r"data\.augment"):
        fit(tiny_model(objective=Watched(), **settings), tiny_stream(npz))
    with pytest.raises(UsageError, match="trains no head"):
        tiny_model(objective=Watched())


def test_the_first_task_has_its_own_recipe_and_resumes(npz):
    def run(*callbacks, **flags):
        model = tiny_model(Sequential(), first_task=Recipe(epochs=3, batch_size=40, lr=0.2))
        return fit(model, tiny_stream(npz), *callbacks, **flags)

    rates = []
    whole = run(
        on("on_train_batch_start", lambda m, *_: rates.append(m.trainer.optimizers[0].param_groups[0]["lr"]))
    )
    assert rates[:7] == pytest.approx([0.2] * 3 + [0.05] * 3 + [0.005])
    run(RunFolder("run"), max_steps=2)
    cli("fit", "--ckpt_path=run/last.ckpt")
    assert same_weights(whole, torch.load("run/last.ckpt")["state_dict"])
    with pytest.raises(UsageError, match="first_task"):
        tiny_model(Joint(), first_task=Recipe())


def test_incremental_pooled_accuracy_by_hand():
    matrix = torch.tensor([[0.9, torch.nan, torch.nan], [0.6, 0.8, torch.nan]])
    assert incremental_pooled_accuracy(matrix, [300, 100, 100]) == pytest.approx((0.9 + 260 / 400) / 2)


def test_top_5_is_scikit_learns(capsys):
    flags = [
        "--model.backbone=MLP",
        "--model.learning.epochs=1",
        "--model.learning.lr=0.001",
        "--data.scenario=class",
    ]
    cli("fit", "--data.source=digits", *flags, "--model.metrics=[top5]", "--run_dir=run")
    model, stream = Classifier.load_from_checkpoint("run/last.ckpt"), TaskStream("digits", scenario="class", seed=0)
    stream.setup()
    expected = [top_k_accuracy_score(y, model(x).detach(), k=5, labels=range(10)) for x, y in stream.test]
    assert results("run")["matrix_top5"][-1] == pytest.approx(expected) and 0.2 < np.mean(expected) < 0.8
    assert results("run")["top5"] == pytest.approx(np.mean(expected))
    sizes = [len(y) for _, y in stream.test]
    assert results("run")["top5_pooled"] == pytest.approx(np.average(expected, weights=sizes))
    capsys.readouterr()
    cli("report", "run")
    assert "top-5 ACC" in capsys.readouterr().out


def test_parameters_and_flops_by_hand(npz):
    fit(tiny_model(Finetune(), backbone=MLP([5])), tiny_stream(npz), RunFolder("run"))
    # The first layer's input needs no gradient, so it costs two products and the head three.
    assert results("run")["train_flops"] == 3 * 2 * 40 * 2 * (2 * 192 * 5 + 3 * 5 * 6)
    assert results("run")["parameters"] == 193 * 5 + 6 * 6


@pytest.mark.parametrize(
    "settings",
    [
        {
            "objective": replay.LiveDistillation(),
            "buffer": replay.Herding(12),
            "learning": {"optimizer": "ConvMuon"},
        },
        {"buffer": replay.OnlineReservoir(30), "retrieval": replay.Uniform(20), "objective": replay.DERPlusPlus()},
    ],
)
def test_flops_are_those_of_pytorchs_counter_around_the_whole_run(npz, settings):
    def run(*callbacks, **flags):
        model = tiny_model(BalancedReview(), backbone=ResNet18(width=2), evaluate="never", **settings)
        return fit(model, tiny_stream(npz), *callbacks, **flags).history.train_flops

    counter = FlopCounterMode(display=False)
    around = (
        on("on_train_start", lambda _: counter.__enter__()),
        on("on_fit_end", lambda _: counter.__exit__(*[None] * 3)),
    )
    assert run(*around) == counter.get_total_flops()
    run(RunFolder("run"), max_steps=9)
    assert run(ckpt_path="run/last.ckpt") == counter.get_total_flops()


def test_a_frozen_backbones_features_count_once_for_each_sample(npz):
    model = fit(tiny_model(Concurrent(), backbone=MLP([5]), freeze_backbone=True), tiny_stream(npz))
    heads = 2 * 2 * 5 * 6
    assert model.history.train_flops == 120 * (2 * 192 * 5 + heads // 2) + model.history.samples_trained * heads
