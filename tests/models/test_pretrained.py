"""Pretrained backbones, features that are computed once, readouts from sums, and export."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import linear_model, neighbors
from support import TinyNet, cli, fit, on, run_python, same_weights, tiny_model, tiny_stream, uncalibrated
from torch import nn
from torchvision.models import ResNet18_Weights

from cl_replay import Concurrent, Finetune
from cl_replay.errors import UsageError
from cl_replay.inference.export import export
from cl_replay.models import MLP, Pretrained, ResNet18
from cl_replay.models.preprocessing import Preprocess, measure
from cl_replay.replay import ClassMeans, PerClass, Ridge
from cl_replay.training import Classifier, RunFolder


def frozen_run(npz, readout, **stream):
    model = tiny_model(Finetune(), {"epochs": 1}, freeze_backbone=True, readout=readout, buffer=PerClass(2))
    fit(model, stream := tiny_stream(npz, scenario="class", **stream)).eval()
    with torch.no_grad():
        return model, stream, model.network.features(stream.train.x).double().numpy(), stream.train.y.numpy()


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [4, 2, 5, 0, 3, 1]])
def test_class_means_and_ridge_end_at_scikit_learns_joint_fit(npz, order):
    readouts = [Ridge(0.7), ClassMeans(), Ridge(3.0, random_features=40)]
    model, stream, features, y = frozen_run(npz, readouts, class_order=order)
    plain, means, random = (
        uncalibrated(model)(stream.train.x, readout=name).detach() for name in model.readout_names
    )
    projection = model.method.fitted[model.readout_names[2]]["projection"].numpy()
    for scores, x, strength in ((plain, features, 0.7), (random, np.maximum(features @ projection, 0), 3.0)):
        assert np.allclose(scores, linear_model.Ridge(strength).fit(x, np.eye(6)[y]).predict(x), atol=1e-4)
    centres = neighbors.NearestCentroid().fit(features, y).centroids_
    cosines = features @ centres.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (features, centres)))
    assert np.allclose(means, cosines, atol=1e-5)


def test_the_ridge_strength_has_the_least_generalised_cross_validation_error(npz):
    model, _, features, y = frozen_run(npz, Ridge(random_features=90))
    fitted = model.method.fitted["Ridge"]
    x = np.maximum(features @ fitted["projection"].numpy(), 0)
    x -= x.mean(0)

    def error(strength):
        hat = 1 / len(x) + x @ np.linalg.solve(x.T @ x + strength * np.eye(90), x.T)
        return np.square(np.eye(6)[y] - hat @ np.eye(6)[y]).sum() / (len(x) - hat.trace()) ** 2

    best = float(fitted["strength"])
    assert error(best) < min(error(best * 10**step) for step in (-1, -0.25, 0.25, 1))
    with pytest.raises(UsageError, match=r"set model\.freeze_backbone"):
        tiny_model(readout=Ridge())


class Counted(TinyNet):
    is_pretrained = normalizes_itself = True
    rows = None

    def build(self, shape):
        torch.manual_seed(0)
        net = super().build(shape)
        net.register_forward_pre_hook(lambda _, x: self.rows.append(len(x[0])))
        return net


@pytest.mark.counts_flops
def test_a_frozen_backbone_sees_each_sample_once_over_all_runs(npz, monkeypatch):
    def run(seed=0, **stream):
        monkeypatch.setattr(Counted, "rows", [])
        model = tiny_model(Concurrent(), backbone=Counted(), freeze_backbone=True, seed=seed)
        fit(model, tiny_stream(npz, seed=seed, **stream))
        return model, sum(Counted.rows) - 4  # Two to find the number of features, and two to try the FLOP counter.

    checks = 3 + 3  # That features repeat, and that they hold after each task. A cached file costs two more.
    (first, count), (second, again), (_, other_seed) = run(), run(), run(seed=1)
    assert (count, again, other_seed) == (120 + 42 + checks, checks + 2, checks + 2) and same_weights(first, second)
    assert run(augment=True)[1] > 200
    [shard] = Path(".data/cache").glob("features-*/*.npz")
    shard.write_bytes(shard.read_bytes()[:900])
    assert run()[1] == 120 + 42 + checks

    monkeypatch.setattr("cl_replay.training.classification.features.with_features", lambda stream, *_: stream)
    torch.testing.assert_close(run()[0].state_dict(), first.state_dict())


def test_the_backbone_has_its_own_learning_rate(npz):
    start = []
    note = on("on_fit_start", lambda module: start.append([p.clone() for p in module.parameters()]))
    cycle = {"scheduler": "OneCycleLR", "scheduler_args": {"max_lr": 0.1}, "scheduler_interval": "step"}
    model = fit(tiny_model(Concurrent(), {"backbone_lr": 0.0, **cycle}), tiny_stream(npz), note)
    assert [torch.equal(*pair) for pair in zip(start[0], model.parameters(), strict=True)] == [True] * 3 + [
        False
    ] * 2


def test_a_hugging_face_checkpoint_loads_and_resumes_without_its_source(npz):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")

    def model():
        return tiny_model(Concurrent(), backbone=Pretrained(str(Path("vit").absolute())))

    whole = fit(model(), stream := tiny_stream(npz)).eval()
    fit(model(), tiny_stream(npz), RunFolder("run"), max_steps=8)
    shutil.rmtree("vit")
    assert same_weights(fit(model(), tiny_stream(npz), RunFolder(), ckpt_path="run/last.ckpt"), whole)
    assert torch.equal(Classifier.load_from_checkpoint("run/last.ckpt")(stream.test[0].x), whole(stream.test[0].x))


@pytest.mark.parametrize(
    ("name", "features"), [("timm/test_vit.r160_in1k", 64), ("torchvision/shufflenet_v2_x0_5", 1024)]
)
def test_timm_and_torchvision_build_from_a_blueprint_of_version_1_with_no_download(name, features):
    blueprint = json.dumps({"size": 224, "mean": [0.5] * 3, "std": [0.5] * 3})
    net = Pretrained(name, 32).build_for_checkpoint([3, 8, 8], blueprint).eval()
    assert net(torch.rand(2, 3, 8, 8)).shape == (2, features)
    with pytest.raises(UsageError, match="no_"):
        Pretrained(name.replace("/", "/no_")).build([3, 8, 8])


@pytest.mark.real_weights
def test_real_weights_give_timms_own_features():
    import timm

    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    settings = timm.data.resolve_model_data_config(theirs)
    pixels = np.random.default_rng(0).integers(60, 200, (32, 32, 3), dtype=np.uint8)
    expected = theirs(timm.data.create_transform(**settings)(Image.fromarray(pixels))[None])
    ours = Pretrained().build([3, 32, 32]).eval()(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    assert nn.functional.cosine_similarity(ours, expected) > 0.999


WITHOUT_US = """
import json, sys
sys.modules["cl_replay"] = None
import numpy as np, onnxruntime, torch
answers = {}
for name in sys.argv[1:]:
    x, extra = np.load("x.npy").transpose(0, 3, 1, 2).copy(), {"classes": ""}
    program = torch.export.load(f"{name}.pt2", extra_files=extra).module()
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    for kind, run, classes in (
        ("pt2", lambda x: program(torch.from_numpy(x)).detach().numpy(), extra["classes"]),
        ("onnx", lambda x: session.run(None, {"samples": x})[0], metadata["classes"]),
    ):
        scores = np.concatenate([run(x[:1]), run(x[1:])])
        answers[f"{name}.{kind}"] = [json.loads(classes)[best] for best in scores.argmax(1)], scores.tolist()
print(json.dumps(answers))
"""


class Scaled(MLP):
    normalizes_itself = True

    def build(self, shape):
        transform = ResNet18_Weights.DEFAULT.transforms(crop_size=12, resize_size=12)
        return nn.Sequential(Preprocess(shape, **measure(transform, *shape[1:])), super().build([3, 12, 12]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_both_exports_give_predicts_answers_without_this_package(npz, config):
    np.save("x.npy", np.load(npz)["x_test"])
    ridge = ["--model.readout=Ridge", "--model.readout.random_features=30", "--model.freeze_backbone=true"]
    runs = {
        "head": (["--data.pad_to=11", "--model.update=WeightAverage"], ["--task=1"]),
        "ridge": (
            [*ridge, "--model.backbone=test_pretrained.Scaled", "--data.scenario=class", "--model.replay=Finetune"],
            [],
        ),
    }
    for name, (flags, task) in runs.items():
        cli("fit", "--config", config, *flags, f"--run_dir={name}")
        for command, output in (("predict", "csv"), ("export", "pt2"), ("export", "onnx")):
            given = ["--input=x.npy"] if command == "predict" else []
            cli(command, f"--ckpt_path={name}/last.ckpt", f"--output={name}.{output}", *task, *given)
    answers = json.loads(run_python("-c", WITHOUT_US, *runs)[0].splitlines()[-1])
    for file, (names, scores) in answers.items():
        rows = list(csv.DictReader(Path(file).with_suffix(".csv").read_text().splitlines()))
        assert names == [row["prediction"] for row in rows] and len(set(names)) > 1
        best = (torch.tensor(scores).softmax(1) if "probability" in rows[0] else torch.tensor(scores)).amax(1)
        assert best.tolist() == pytest.approx([float(list(row.values())[-1]) for row in rows], abs=1e-4)
    assert len(answers) == 4


@pytest.mark.filterwarnings("error:No complete tensor")
def test_a_channels_last_resnet_exports_whole(npz):
    model = fit(tiny_model(Finetune(), {"epochs": 1}, backbone=ResNet18(width=16)), tiny_stream(npz)).eval()
    export(model, "model.pt2", task=1)
    x = torch.from_numpy(np.load(npz)["x_test"]).permute(0, 3, 1, 2)
    assert torch.allclose(torch.export.load("model.pt2").module()(x), model(x, 1), atol=1e-4)
