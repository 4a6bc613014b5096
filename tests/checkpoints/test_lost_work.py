"""Nothing is lost, checkpoints stay small, and a mistake gets one line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from support import (
    Killed,
    TinyNet,
    cli,
    fit,
    on,
    refused,
    results,
    same_weights,
    tiny_model,
    tiny_stream,
)
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import Imported, ResNet18
from cl_replay.replay import Distillation, OwnLoss, Recipe
from cl_replay.training import Classifier, OwnModel, RunFolder


def test_a_folder_with_results_or_a_users_config_is_not_written_over(config, capsys):
    cli("fit", "--config", config, "--run_dir=run", "--trainer.enable_checkpointing=false")
    before = results("run")
    assert "results.json, which would be lost" in refused(capsys, "fit", "--config", config, "--run_dir=run")
    assert results("run") == before
    shutil.copy(config, "config.yaml")
    assert "config.yaml, which would be lost" in refused(capsys, "fit", "--config=config.yaml", "--run_dir=.")


def small_net():
    return TinyNet().build([3, 8, 8])


def test_a_checkpoint_outlives_the_file_of_its_initial_weights(npz):
    def model():
        return tiny_model(backbone=Imported("test_lost_work.small_net", weights="start.pt"))

    torch.save(small_net().state_dict(), "start.pt")
    whole = fit(model(), tiny_stream(npz), RunFolder("whole"))
    fit(model(), tiny_stream(npz), RunFolder("run"), max_steps=9)
    Path("start.pt").unlink()
    assert same_weights(fit(model(), tiny_stream(npz), RunFolder(), ckpt_path="run/last.ckpt"), whole)
    assert results("run")["content"] == results("whole")["content"]
    assert same_weights(Classifier.load_from_checkpoint("run/last.ckpt"), whole)
    with pytest.raises(UsageError, match=r"backbone\.weights.*start\.pt"):
        fit(model(), tiny_stream(npz), RunFolder("new"))
    assert not Path("new").exists()


@pytest.mark.parametrize("error", [Killed, KeyboardInterrupt])
def test_the_callers_generator_comes_back_after_a_failure(npz, error):
    def fail(*_):
        raise error

    torch.manual_seed(5)
    model, stream, before = tiny_model(), tiny_stream(npz), torch.get_rng_state()
    with pytest.raises((Killed, SystemExit)):
        fit(model, stream, on("on_train_batch_end", fail))
    assert torch.equal(torch.get_rng_state(), before)
    assert Classifier().seed == 5


def test_the_convolution_that_torch_gets_wrong_in_bfloat16_is_refused(npz, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    with pytest.raises(UsageError, match="strided convolution on a 1 x 1 image"):
        fit(tiny_model(backbone=ResNet18("3x3-stride2", 2)), tiny_stream(npz), precision="bf16-mixed")
    assert fit(tiny_model(), tiny_stream(npz), precision="bf16-mixed").finished


def test_label_smoothing_over_heads_of_unequal_size(npz):
    smooth, expected, losses = nn.CrossEntropyLoss(label_smoothing=0.1), [], []

    def by_hand(module, batch, _):
        rows = zip(module.network(batch.x, batch.task), batch.y, strict=True)
        each = [smooth(row[row.isfinite()], y - row.isfinite().nonzero()[0, 0]) for row, y in rows]
        expected.append(torch.stack(each).mean().item())

    note = on("on_train_batch_end", lambda _, outputs, *rest: losses.append(outputs["loss"].item()))
    stream = tiny_stream(npz, num_tasks=None, classes_per_task=[4, 2])
    fit(tiny_model(Concurrent(), objective=OwnLoss(smooth)), stream, on("on_train_batch_start", by_hand), note)
    assert losses == pytest.approx(expected, abs=1e-5)


def test_an_own_model_takes_an_objective_and_is_told_what_is_ignored(npz):
    class Mine(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(192, 6)

        def forward(self, x):
            return self.layer(x.flatten(1))

        def training_step(self, batch):
            return cross_entropy(self(batch[0]), batch[1])

    def run(**settings):
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="not its training_step"):
            module = OwnModel(Mine(), learning=Recipe(epochs=2), **settings)
        return fit(module, tiny_stream(npz, scenario="class"))

    assert same_weights(run(), run(objective=Distillation(0.0)))
    assert not same_weights(run(), module := run(objective=Distillation()))
    assert "not its training_step" in module.notes()[0]


class Odd(nn.Flatten):
    def __init__(self, wrap, always):
        super().__init__()
        self.wrap, self.always = wrap, always

    def forward(self, x):
        return self.wrap(super().forward(x)) if self.always or self.training else super().forward(x)


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("wrap", [lambda x: (x, x), lambda x: {"features": x}])
def test_a_backbone_must_return_one_tensor(npz, wrap, always):
    with pytest.raises(UsageError, match=f"returns a (tuple|dict) in {'evaluation' if always else 'training'}"):
        fit(tiny_model(backbone=Odd(wrap, always)), tiny_stream(npz))


def test_tokens_reach_an_embedding_as_they_are():
    y = np.arange(200) % 4
    np.savez("text.npz", x=np.random.default_rng(0).integers(5, size=(200, 6)) + 300 * y[:, None], y=y)
    backbone = nn.EmbeddingBag(1000, 8)
    with pytest.raises(UsageError, match=r"set data\.axes to NT"):
        fit(tiny_model(backbone=backbone), TaskStream("text.npz"))
    assert (
        fit(
            tiny_model(Concurrent(), {"epochs": 6}, backbone=backbone), TaskStream("text.npz", axes="NT")
        ).metrics()["acc"]
        > 0.9
    )


def test_a_function_named_as_its_module():
    assert (
        type(Imported("torchvision.models.googlenet", {"init_weights": False}).build([3])).__name__ == "GoogLeNet"
    )


@pytest.mark.parametrize("command", ["test", "predict"])
def test_inference_with_another_backbone_is_refused(config, capsys, command):
    cli("fit", "--config", config, "--run_dir=run")
    line = refused(capsys, command, "--ckpt_path=run/last.ckpt", "--model.backbone.batch_norm=false")
    assert "model.backbone.batch_norm was True" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed_everything=-1"], "seed_everything runs from 0"),
        (["--seed_everything=100000000000"], "seed_everything runs from 0"),
        (["--trainer.accumulate_grad_batches=0"], "must be above 0"),
        (["--model.backbone=torch.nn.Upsample", "--model.backbone.size=10000000"], "memory"),
    ],
)
def test_mistakes_get_one_line(config, capsys, flags, message):
    assert message in refused(capsys, "fit", "--config", config, *flags)


def test_an_allocation_that_fails_in_training(config, capsys, monkeypatch):
    monkeypatch.setattr(Classifier, "training_step", lambda *_: torch.empty(2**50))
    assert refused(capsys, "fit", "--config", config).startswith("error: out of memory")


def test_the_theory_never_prints_infinity(capsys):
    assert "noise runs from 0 to" in refused(capsys, "theory", "--noise=1e200")
    cli("theory", "--noise=1e15", "--trials=5", "--versus=Sequential", "--json")
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["generalization"] > 1e28
