"""Every method on a pretend CUDA and MPS device, and on a real GPU where there is one."""

import csv
from collections import Counter
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from pretend_gpu import Gpu
from support import Digits, cli, digit_tasks, fit, results, saved_classes, tiny_model, tiny_stream
from support_avalanche import Net, avalanche, tiny_benchmark
from torch import nn

from cl_replay import (
    BalancedReview,
    Concurrent,
    Finetune,
    GDumb,
    Hybrid,
    Joint,
    ReplayLoop,
    ReviewForgotten,
    Sequential,
    replay,
)
from cl_replay.data import RegressionStream, TaskStream
from cl_replay.errors import UsageError
from cl_replay.integrations import StrategyPlugin
from cl_replay.models import MLP, Cosine, ResNet18
from cl_replay.training import OwnModel, Regressor, RunFolder, extend, fit_tasks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")
REAL = "cuda" if torch.cuda.is_available() else "mps" if MPSAccelerator.is_available() else None
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not REAL, reason="needs a GPU")]


class RealGpu:
    def __init__(self):
        self.device, self.waits, self.is_mps = torch.device(REAL, 0), Counter(), REAL == "mps"
        self.active = nullcontext

    def trainer_flags(self):
        return {"accelerator": REAL, "devices": 1}


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.counts_flops), "mps", pytest.param("real", marks=needs_gpu)]
)
def gpu(request):
    return RealGpu() if request.param == "real" else Gpu(request.param)


class WaitsInSteps(Callback):
    """From the start of an epoch's second step to the end of its last, so with the loading of batches."""

    def __init__(self, gpu):
        self.gpu, self.found = gpu, Counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        if number:
            self.found += self.gpu.waits
        self.gpu.waits.clear()


def fit_on(gpu, model, stream, *callbacks, **flags):
    """Returns the waits inside steps. On MPS a copy to the device has to wait."""
    waits = WaitsInSteps(gpu)
    with gpu.active():
        fit(model, stream, waits, *callbacks, **gpu.trainer_flags(), **flags)
    return [wait for wait in waits.found if not (gpu.is_mps and wait.startswith("to device"))]


def review(similarity):
    return Hybrid(similarity, threshold=1e9, max_reviews=1)


class TwoLayers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten())


ONLINE = {"buffer": replay.OnlineReservoir(12), "learning": {"epochs": 1, "batch_size": 8}}
METHODS = {
    "hybrid": {"replay": review(replay.GradientCosine(fit_new_head=True)), "reestimate_batch_norm": True},
    "sequential, DER++": {"replay": Sequential(), "objective": replay.DERPlusPlus(), "buffer": replay.Reservoir(9)},
    "distillation": {"replay": review(replay.FeatureDistance()), "objective": replay.Distillation()},
    "iCaRL": {
        "objective": [replay.LiveDistillation(), replay.FeatureDistillation()],
        "buffer": replay.Herding(12),
        "readout": [replay.NearestMean(), replay.Head()],
    },
    "A-GEM": {"replay": Finetune(), "update": [replay.AGEM(8), replay.WeightAverage(0.5)]},
    "GDumb": {"replay": GDumb(), "buffer": replay.ClassBalanced(40)},
    "balanced review": {"replay": BalancedReview(review(replay.FeatureDistance())), "objective": replay.ERACE()},
    "balanced softmax": {
        "objective": [replay.BalancedSoftmax(), replay.LiveDistillation()],
        "learning": {"epochs": 1, "optimizer": "ConvMuon"},
    },
    "joint ResNet": {"replay": Joint(), "backbone": ResNet18(width=16), "learning": {"epochs": 1, "lr": 0.001}},
    "textures": {"replay": review(replay.TextureDistance()), "backbone": TwoLayers()},
    "frozen": {"freeze_backbone": True, "readout": [replay.Ridge(random_features=20), replay.ClassMeans()]},
    "EWC, SI and mixup": {"objective": [replay.EWC(1), replay.SI(), replay.Mixup()], "backbone": MLP([8])},
    "growing": {"objective": [replay.DynamicExpansion(), replay.LiveDistillation()]},
    "reacting": {"replay": ReviewForgotten(checks=1, drop=0.0)},
    "WA": {"objective": replay.WA()},
    "BiC": {"objective": replay.BiC()},
    "LUCIR": {"objective": replay.LUCIR(), "head": Cosine()},
    "CLS-ER": {**ONLINE, "objective": replay.CLSER()},
    "online DER++": {**ONLINE, "objective": replay.DERPlusPlus(label_samples=4)},
    "online MIR": {**ONLINE, "buffer": replay.OnlineClassBalanced(12), "retrieval": replay.MIR(2, 2, "sum", 6)},
}


def method(name):
    return tiny_model(**{"replay": Concurrent(), "learning": {"epochs": 1}, **METHODS[name]})


@cache
def on_the_cpu(npz, name):
    return fit(method(name), tiny_stream(npz, scenario="class", augment=name != "frozen"))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_resumes_without_waiting_for_the_device_and_scores_as_on_the_cpu(gpu, npz, name):
    def stream():
        return tiny_stream(npz, scenario="class", augment=name != "frozen")

    assert fit_on(gpu, method(name), stream(), RunFolder("run"), max_steps=4) == []
    assert fit_on(gpu, method(name), stream(), RunFolder(), ckpt_path="run/last.ckpt") == []
    on_cpu, found = on_the_cpu(npz, name), results("run")
    assert (found["device"], found["samples_trained"]) == (gpu.device.type, on_cpu.history.samples_trained)
    assert found["acc"] == pytest.approx(on_cpu.metrics()["acc"], abs=0.15 if isinstance(gpu, RealGpu) else 0.03)


@pytest.mark.parametrize("name", ["hybrid", "online DER++"])
def test_data_that_would_crowd_the_device_stays_on_the_host(npz, name):
    stream = tiny_stream(npz, scenario="class")
    assert fit_on(Gpu(free_bytes=1000), method(name), stream) == []
    assert not getattr(stream.train.x.untyped_storage(), "on_gpu", False)


class Planted(replay.Penalty):
    def __init__(self, fault):
        self.fault = fault

    def penalty(self, batch):
        return self.fault(batch)


@pytest.mark.parametrize(
    ("fault", "wait"),
    [
        (lambda batch: batch.features.mean().item(), "_local_scalar_dense"),
        (lambda batch: batch.features[batch.replayed].sum(), "a mask"),
        (lambda batch: (batch.features * torch.ones(12).to(batch.y.device)).mean(), "to device"),
    ],
)
def test_a_planted_wait_is_found(npz, fault, wait):
    found = fit_on(Gpu(), tiny_model(Concurrent(), objective=Planted(fault)), tiny_stream(npz))
    assert any(wait in each for each in found)


@pytest.mark.parametrize(
    ("kind", "fault", "error"),
    [
        ("cuda", lambda batch: (batch.features * torch.ones(12)).mean(), "same device"),
        ("cuda", lambda batch: batch.y.numpy().mean(), "to numpy"),
        ("cuda", lambda b: torch.rand((), device=b.y.device, generator=b.step.generator), "for generator"),
        ("mps", lambda batch: batch.features.double().mean(), "float64"),
        ("mps", lambda batch: torch.ones(1).to(batch.y.device, non_blocking=True), "does not block"),
    ],
)
def test_a_planted_fault_is_found(npz, kind, fault, error):
    with pytest.raises((RuntimeError, TypeError), match=error):
        fit_on(Gpu(kind), tiny_model(objective=Planted(fault)), tiny_stream(npz))


def test_without_the_guard_a_resnet_is_in_channels_last_on_mps(npz, monkeypatch):
    monkeypatch.setattr("cl_replay.training.classifier.avoid_channels_last", lambda *args: None)
    with pytest.raises(RuntimeError, match="channels-last"):
        fit_on(Gpu("mps"), method("joint ResNet"), tiny_stream(npz))


def test_a_run_is_extended(gpu, npz):
    stream = TaskStream(saved_classes(npz, 0, 1), 1, scenario="class", seed=0)
    fit_on(gpu, method("iCaRL"), stream, RunFolder("first"))
    assert fit_on(gpu, *extend("first", saved_classes(npz, 2, 3)), RunFolder("second")) == []
    assert len(results("second")["matrix"]) == 2


def test_test_and_predict_take_their_own_device(gpu, config, capsys, monkeypatch):
    def outputs(*flags):
        capsys.readouterr()
        cli("test", "--ckpt_path=run/last.ckpt", *flags)
        table, device = capsys.readouterr()
        cli("predict", "--ckpt_path=run/last.ckpt", *flags)
        return device, table, [row["prediction"] for row in csv.DictReader(capsys.readouterr().out.splitlines())]

    cli("fit", "--config", config, "--run_dir=run", "--model.readout=NearestMean")
    on_cpu = outputs("--trainer.accelerator=cpu")
    devices = []
    monkeypatch.setattr("cl_replay.cli.trainers.Trainer", lambda **flags: Trainer(**flags | gpu.trainer_flags()))
    hook = nn.modules.module.register_module_forward_hook(lambda *call: devices.append(call[1][0].device.type))
    with gpu.active(), hook:
        device, *found = outputs()
    assert on_cpu[0].startswith("Device: cpu") and device.startswith(f"Device: {gpu.device.type}")
    assert (found, devices[-1]) == (list(on_cpu[1:]), gpu.device.type)


def test_a_run_from_several_gpus_is_tested_on_whatever_is_here(config, capsys):
    cli("fit", "--config", config, "--run_dir=run")
    assert f"Device: {results('run')['device_name']}" in capsys.readouterr().out
    checkpoint = torch.load("run/last.ckpt")
    moved = checkpoint["cl_replay_config"].replace("accelerator: cpu", "accelerator: tpu")
    torch.save(checkpoint | {"cl_replay_config": moved.replace("devices: 1", "devices: [2, 3]")}, "other.ckpt")
    cli("test", "--ckpt_path=other.ckpt")
    assert f"{100 * results('run')['acc']:.2f}" in capsys.readouterr().out
    cli("predict", "--ckpt_path=other.ckpt", "--output=guesses.csv")
    assert len(Path("guesses.csv").read_text().splitlines()) == 1 + 42


@pytest.mark.parametrize("buffer", [replay.Herding(8), replay.OnlineReservoir(8)])
def test_the_plugin(gpu, buffer):
    def plans(device):
        torch.manual_seed(0)
        model, benchmark = Net(), tiny_benchmark()
        plugin = StrategyPlugin(review(replay.GradientCosine()), buffer, replay.ReviewRecipe(epochs=1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"train_mb_size": 8, "evaluator": None, "plugins": [plugin], "device": device}
        avalanche.training.Naive(model=model, optimizer=optimizer, **options).train(benchmark.train_stream)
        return [len(plan.stages) for plan in plugin.plans]

    with gpu.active():
        assert plans(gpu.device) == [1, 2, 2]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.GRU(24, 5, batch_first=True), nn.Linear(5, 6)

    def forward(self, x):
        return self.head(self.memory(x.transpose(1, 2).flatten(2))[0][:, -1])


def test_a_recurrent_model_that_is_on_the_device_already_is_probed(gpu, npz):
    with gpu.active():
        model = Recurrent().to(gpu.device)
    recipes = {"learning": replay.Recipe(epochs=1), "review": replay.ReviewRecipe(epochs=1)}
    module = OwnModel(model, replay=review(replay.GradientCosine()), **recipes)
    fit_on(gpu, module, tiny_stream(npz))
    assert len(module.learner.plans[2].scores["GradientCosine"]) == 2
    assert torch.backends.cudnn.enabled


def test_a_lightning_module_of_ones_own(gpu):
    def trainer(stage):
        return Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **gpu.trainer_flags())

    with gpu.active():
        card = fit_tasks(Digits(), ReplayLoop(Concurrent()), *digit_tasks(2), trainer, "run")
    assert (len(card.matrix), results("run")["device"]) == (2, gpu.device.type)


def test_float64_is_refused_on_mps_and_the_command_line_avoids_it(monkeypatch, capsys):
    with pytest.raises(UsageError, match=r"set trainer\.accelerator to cpu"):
        fit_on(Gpu("mps"), Regressor(), RegressionStream())
    np.savez("times.npz", x=1.7e9 + np.arange(40.0)[:, None], y=np.arange(40) % 4)
    with pytest.raises(UsageError, match="needs float64"):
        fit_on(Gpu("mps"), tiny_model(backbone=nn.Linear(1, 2)), TaskStream("times.npz", 2))
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    cli("fit", "--config=linear", "--trainer.accelerator=auto", "--run_dir=run")
    assert results("run")["device"] == "cpu"


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) for name in ("distillation", "A-GEM")])
def test_mixed_precision_scores_near_the_cpu(npz, precision, name):
    on_gpu = fit(method(name), tiny_stream(npz), accelerator=REAL, devices=1, precision=precision)
    assert on_gpu.metrics()["acc"] == pytest.approx(fit(method(name), tiny_stream(npz)).metrics()["acc"], abs=0.15)
