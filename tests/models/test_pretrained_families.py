"""Tiny networks of many families give the features that their own libraries give, or are refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from support import fit, same_weights, tiny_model, tiny_stream
from torch import nn

from cl_replay import Concurrent
from cl_replay.errors import UsageError
from cl_replay.inference.export import export
from cl_replay.models import Pretrained
from cl_replay.models.preprocessing import Preprocess, measure
from cl_replay.training import Classifier, RunFolder

PIXELS = np.random.default_rng(0).integers((40, 70, 100), (160, 190, 220), (20, 27, 3), dtype=np.uint8)
IMAGE, X = Image.fromarray(PIXELS), torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {**TOWER, "image_size": 32, "patch_size": 8}
MAE = {**VIT, "decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 16}
BOTH = {"text_config": {**TOWER, "vocab_size": 20}, "vision_config": VIT}
STAGES = {"hidden_sizes": [8, 8, 16, 24], "depths": [1] * 4}
SQUARE, EDGE = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 32}}
CROP = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}


def classifier_input(*heads):
    def read(model, x):
        seen = []
        for head in heads or ["classifier"]:
            getattr(model, head).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1)))
        model(pixel_values=x)
        return sum(seen) / len(seen)

    return read


def pooled(model, x):
    return model(pixel_values=x).pooler_output


def embedding(model, x):
    output = model.get_image_features(pixel_values=x)
    return getattr(output, "pooler_output", output)


def unmasked(model, x):
    model.config.mask_ratio = 0.0
    return model(pixel_values=x).last_hidden_state[:, 0]


def map_mean(model, x):
    return model(pixel_values=x).last_hidden_state.mean((2, 3))


SEGFORMER = {**STAGES, "num_attention_heads": [1] * 4, "sr_ratios": [1] * 4}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}
LEVIT = {"image_size": 32, "hidden_sizes": [16, 16, 16], "depths": [1] * 3, "num_attention_heads": [1] * 3}
MOBILEVIT = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "image_size": 32}
CVT = {"embed_dim": [8, 8, 16], "num_heads": [1] * 3, "depth": [1, 2, 3]}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.5}
READ = classifier_input()
# The model's class and settings, its image processor's, and how its library gets its features.
TRANSFORMERS = {
    "ViTForImageClassification": (VIT, "ViT", {**SQUARE, "do_normalize": False}, READ),
    "ViTModel": (VIT, "ViT", {**SQUARE, "do_rescale": False, "resample": 3}, pooled),
    "ViTMSNModel": (VIT, "ViT", SQUARE, lambda model, x: model(x).last_hidden_state[:, 0]),
    "ViTMAEModel": (VIT, "ViT", SQUARE, unmasked),
    "ViTMAEForPreTraining": (MAE, "ViT", SQUARE, lambda model, x: unmasked(model.vit, x)),
    "DeiTForImageClassificationWithTeacher": (
        VIT,
        "DeiT",
        {**CROP, "size": {"height": 37, "width": 37}},
        classifier_input("cls_classifier", "distillation_classifier"),
    ),
    "BeitForImageClassification": (VIT, "Beit", {**SQUARE, "crop_size": 24, "do_center_crop": False}, READ),
    "Dinov2Model": (VIT, "Bit", CROP, pooled),
    "Dinov2ForImageClassification": (VIT, "Bit", CROP, READ),
    "IJepaForImageClassification": (VIT, "ViT", {**SQUARE, "rescale_factor": 1 / 127.5}, READ),
    "CLIPModel": (BOTH, "CLIP", CROP, embedding),
    "CLIPVisionModel": (VIT, "CLIP", CROP, pooled),
    "CLIPVisionModelWithProjection": (VIT, "CLIP", CROP, lambda model, x: model(x).image_embeds),
    "SiglipModel": (BOTH, "Siglip", SQUARE, embedding),
    "SiglipVisionModel": (VIT, "Siglip", SQUARE, pooled),
    "SwinForImageClassification": (SWIN, "ViT", SQUARE, READ),
    "SegformerForImageClassification": (SEGFORMER, "Segformer", {"size": {"height": 64, "width": 96}}, READ),
    "SegformerModel": (SEGFORMER, "Segformer", {"size": {"height": 64, "width": 64}}, map_mean),
    "ResNetForImageClassification": ({**STAGES, "embedding_size": 8}, "ConvNext", EDGE, READ),
    "ConvNextForImageClassification": (STAGES, "ConvNext", {**EDGE, "crop_pct": 0.7}, READ),
    "PoolFormerForImageClassification": (STAGES, "PoolFormer", {**CROP, **EDGE}, READ),
    "LevitForImageClassification": (LEVIT, "Levit", {**CROP, **EDGE}, READ),
    "CvtForImageClassification": (CVT, "ViT", {"do_resize": False}, READ),
    "MobileViTForImageClassification": ({**MOBILEVIT, "initializer_range": 0.3}, "MobileViT", CROP, READ),
    "EfficientNetForImageClassification": (EFFICIENTNET, "EfficientNet", {**SQUARE, "resample": 0}, READ),
}
TIMM = {
    "test_resnet": {"crop_pct": 0.8, "interpolation": "bilinear"},
    "test_vit": {"crop_pct": 0.9, "crop_mode": "squash"},
    "test_convnext": {"crop_pct": 1.0, "crop_mode": "border"},
    "test_efficientnet": {"input_size": [3, 32, 48], "interpolation": "lanczos"},
    "test_byobnet": {"interpolation": "nearest", "mean": [0.0, 0.1, 0.2]},
    "test_nfnet": {},
}


def save_transformers(name, folder="net"):
    settings, processor, preprocessing, _ = TRANSFORMERS[name]
    kind = getattr(hf, name)
    model = kind(kind.config_class(**settings)).eval()
    processor = getattr(hf, f"{processor}ImageProcessor")(**preprocessing)
    for each in (model, processor):
        each.save_pretrained(folder)
    return model, processor(images=IMAGE, return_tensors="pt")["pixel_values"]


def save_timm(name, folder="net"):
    overlay = {"input_size": [3, 32, 32], **TIMM[name]}
    model = timm.create_model(name, pretrained_cfg_overlay=overlay)
    Path(folder).mkdir()
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
    Path(folder, "config.json").write_text(
        json.dumps({"architecture": name, "pretrained_cfg": model.pretrained_cfg})
    )


@torch.no_grad()
def check(backbone, their_input, their_features, forget=lambda: shutil.rmtree("net")):
    """Then the source goes, and the network that is built for a checkpoint must be the same one."""
    ours = backbone.build(X.shape[1:]).eval()
    one_level = ours[0].colours.abs().max() / 255
    features, expected = ours(X).flatten(1), their_features.flatten(1)
    difference = (features - expected).norm() / expected.norm()
    assert (ours[0](X) - their_input).abs().max() < 1.5 * one_level
    assert (ours[1](their_input).flatten(1) - expected).norm() < 1e-5 * expected.norm()
    assert features.shape == expected.shape and difference < 0.02
    forget()
    again = backbone.build_for_checkpoint(X.shape[1:], ours.blueprint).eval()
    again.load_state_dict(ours.state_dict())
    assert torch.allclose(again(X), ours(X), atol=1e-6) and again.blueprint == ours.blueprint
    with torch.enable_grad():  # What DDP needs.
        again.train()(torch.cat([X, 1 - X])).sum().backward()
    assert [name for name, p in again.named_parameters() if p.requires_grad == (p.grad is None)] == []


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    model, x = save_transformers(name)
    check(Pretrained("net"), x, TRANSFORMERS[name][-1](model, x))


@pytest.mark.parametrize(
    ("name", "size"), [*((name, None) for name in TIMM), ("test_vit", 48), ("test_resnet", 50)]
)
def test_timm(name, size):
    save_timm(name)
    sized = {"img_size": size} if size and name == "test_vit" else {}
    model = timm.create_model("local-dir:net", pretrained=True, num_classes=0, **sized).eval()
    config = timm.data.resolve_model_data_config(model, {"img_size": size})
    x = timm.data.create_transform(**config)(IMAGE)[None]
    check(Pretrained("net", size), x, model(x))


@pytest.mark.parametrize(
    ("name", "head"),
    [("shufflenet_v2_x0_5", "fc"), ("mobilenet_v3_small", "classifier.3")],
)
def test_torchvision(name, head, monkeypatch):
    weights, model = torchvision.models.get_model_weights(name).DEFAULT, torchvision.models.get_model(name)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 64, 64)], model)  # Or the features would vanish.
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: model.state_dict())
    x, seen = weights.transforms()(X), []
    model.get_submodule(head).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.eval()(x)
    check(Pretrained(f"torchvision/{name}"), x, seen[0], monkeypatch.undo)


def test_torchvisions_vit_has_the_size_of_its_weights_and_refuses_another(monkeypatch):
    def tiny(name, weights, image_size):
        assert not weights or image_size == weights.transforms().crop_size[0]
        return torchvision.models.VisionTransformer(image_size, 32, 1, 1, 8, 8)

    monkeypatch.setattr(torchvision.models, "get_model", tiny)
    swag = Pretrained("torchvision/vit_b_16.IMAGENET1K_SWAG_E2E_V1")
    again = swag.build_for_checkpoint([1, 8, 8], swag.build([1, 8, 8]).blueprint)
    assert again[1].encoder.pos_embedding.shape[1] == (384 // 32) ** 2 + 1
    with pytest.raises(UsageError, match=r"torchvision/vit_b_16.*backbone\.size"):
        Pretrained("torchvision/vit_b_16", 128).build([1, 8, 8])


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel", "ViTMAEModel", "CvtForImageClassification"])
def test_another_size_scales_the_whole_preprocessing(name):
    save_transformers(name)
    ours = Pretrained("net", 64).build(X.shape[1:]).eval()
    assert ours[0](X).shape == (1, 3, 64, 64) and torch.equal(ours(X), ours(X))
    assert json.loads(ours.blueprint)["preprocessing"]["rows"][1] == (74 if name == "CLIPModel" else 64)


def test_grey_images_are_taken_for_rgb_ones_and_overshoots_are_cut():
    transform = timm.data.create_transform(24, interpolation="bicubic")
    pixels = 255 * (PIXELS[..., 0] > 128).astype(np.uint8)
    ours = Preprocess([1, 20, 27], **measure(transform, 20, 27))(torch.from_numpy(pixels)[None, None] / 255)
    assert torch.allclose(ours[0], transform(Image.fromarray(pixels).convert("RGB")), atol=1.5 / 255 / 0.224)


@pytest.mark.parametrize("change", [torch.sqrt, lambda x: x.flip(2), lambda x: x / (x.max() + 0.5), torch.flatten])
def test_preprocessing_that_we_cannot_do_is_refused_by_name(change, monkeypatch):
    save_timm("test_resnet")
    to_tensor = torchvision.transforms.ToTensor()
    monkeypatch.setattr(timm.data, "create_transform", lambda **_: lambda image: change(to_tensor(image)))
    with pytest.raises(UsageError, match=r"net.*preprocessing"):
        Pretrained("net").build(X.shape[1:])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: hf.GLPNModel(hf.GLPNConfig(**SEGFORMER)), "net.*feature vector"),
        (lambda: hf.BertModel(hf.BertConfig(**TOWER, vocab_size=9)), "net.*image processor"),
        (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**VIT)), "net.*trained feature vector"),
    ],
)
def test_a_model_with_no_trained_pooling_is_refused_by_name(model, message):
    model = model()
    weights = {k: x for k, x in model.state_dict().items() if "CLIP" not in type(model).__name__ or "fc1" not in k}
    model.save_pretrained("net", state_dict=weights)
    if model.main_input_name == "pixel_values":
        hf.ViTImageProcessor(**SQUARE).save_pretrained("net")
    with pytest.raises(UsageError, match=message):
        Pretrained("net").build(X.shape[1:])


def test_every_name_that_timm_takes(monkeypatch):
    save_timm("test_resnet")
    weights = torch.load("net/pytorch_model.bin")
    monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda _, file, **__: f"net/{file}")
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(weights))
    names = ["net", "local-dir:net", "timm/local-dir:net", "hf-hub:a/b", "hf_hub:a/b", "timm/hf-hub:a/b"]
    for name in [*names, "timm/test_resnet.r160_in1k", "timm/test_resnet"]:
        built = Pretrained(name, 32).build([3, 8, 8])
        assert torch.equal(built[1].conv1[0].weight, weights["conv1.0.weight"]), name
    with pytest.raises(UsageError, match="timm/NAME"):
        Pretrained("resnet18").build([3, 8, 8])
    with pytest.raises(UsageError, match="no file at gone"):
        Pretrained("./gone").build([3, 8, 8])


@pytest.mark.filterwarnings("ignore:Mapping deprecated")
def test_an_older_timm_name_has_the_preprocessing_of_its_weights(monkeypatch):
    older = {"older_test_vit": "test_vit.r160_in1k"}
    timm.models.register_model_deprecations("timm.models.vision_transformer", older)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    torch.manual_seed(0)
    current = Pretrained("timm/test_vit.r160_in1k", 32).build(X.shape[1:]).eval()
    torch.manual_seed(0)
    check(Pretrained("timm/older_test_vit", 32), current[0](X), current(X), monkeypatch.undo)


def test_a_size_that_timm_cannot_fit_the_weights_to_is_refused():
    save_timm("test_vit")
    with pytest.raises(UsageError, match=r"net.*backbone\.size to null"):
        Pretrained("net", 8).build([3, 8, 8])


class LowRank(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.update = nn.Sequential(nn.Linear(layer.in_features, 1), nn.Linear(1, layer.out_features))

    def forward(self, x):
        return self.layer(x) + self.update(x)


class Adapted(Pretrained):
    def build(self, shape):
        module = super().build(shape).requires_grad_(False)
        module[1].blocks[0].attn.qkv = LowRank(module[1].blocks[0].attn.qkv)
        return nn.Sequential(module, nn.Tanh())


def test_a_subclass_with_adapters_loads_and_resumes_without_its_source(npz):
    save_timm("test_vit")

    def run(*callbacks, **flags):
        return fit(
            tiny_model(Concurrent(), {"epochs": 1}, backbone=Adapted("net")), tiny_stream(npz), *callbacks, **flags
        )

    whole = run(RunFolder("whole"))
    run(RunFolder("part"), max_steps=4)
    shutil.rmtree("net")
    assert same_weights(Classifier.load_from_checkpoint("whole/last.ckpt"), whole)
    assert same_weights(run(RunFolder(), ckpt_path="part/last.ckpt"), whole)


def test_a_blueprint_of_version_1_keeps_its_preprocessing_and_pooling():
    model, _ = save_transformers("Dinov2ForImageClassification")
    blueprint = {"size": 32, "mean": [0.5] * 3, "std": [0.25] * 3, "pools": True, "config": model.config.to_dict()}
    ours = Pretrained("gone").build_for_checkpoint([3, 32, 32], json.dumps(blueprint)).eval()
    ours[1].network.load_state_dict(model.dinov2.state_dict())
    ours[0].load_state_dict(ours[0].state_dict() | {"mean": torch.full((3, 1, 1), 0.5), "std": ours[0].std / 4})
    x = torch.rand(1, 3, 32, 32)
    assert torch.allclose(ours(x), model.dinov2((x - 0.5) / 0.25).pooler_output, atol=1e-6)
    assert json.loads(ours.blueprint) == json.loads(json.dumps(blueprint))
    assert all(p.requires_grad for p in ours.parameters())  # The stored optimizer has them all.
    with pytest.raises(UsageError, match="later cl_replay"):
        Pretrained("gone").build_for_checkpoint([3, 32, 32], '{"version": 3}')


def test_a_stored_masked_autoencoder_gives_its_class_token():
    model, x = save_transformers("ViTMAEModel")
    expected, blueprint = unmasked(model, x), json.loads(Pretrained("net").build(X.shape[1:]).blueprint)
    pooled = {"dropped": [], "heads": [], "is_tower": False, "interpolates": True, "unmasks": True}
    network = {"class": "ViTMAEModel", "config": model.config.to_dict(), "pooled": pooled}
    stored = json.dumps(blueprint | {"network": network, "unused": []})
    ours = Pretrained("net").build_for_checkpoint(X.shape[1:], stored).eval()
    ours[1].network.load_state_dict(model.state_dict())
    assert torch.allclose(ours[1](x), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["CLIPModel", "ViTMAEModel", "Dinov2ForImageClassification"])
def test_both_exports_hold_the_preprocessing_and_pooling(npz, name):
    import onnxruntime

    save_transformers(name)
    model = fit(
        tiny_model(Concurrent(), {"epochs": 1}, backbone=Pretrained("net")), stream := tiny_stream(npz)
    ).eval()
    x = stream.test[1].x
    for file in ("model.pt2", "model.onnx"):
        export(model, file, task=1)
    [scores] = onnxruntime.InferenceSession("model.onnx").run(None, {"samples": x.numpy()})
    for exported in (torch.export.load("model.pt2").module()(x), torch.from_numpy(scores)):
        assert torch.allclose(exported, model(x, 1), atol=1e-4)
