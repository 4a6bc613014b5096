"""The image models of Hugging Face's transformers, and the image towers of its models of images and text."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cl_replay.models.libraries.base import Loaded, Unsupported, import_library, run, unused_parameters
from cl_replay.models.preprocessing import Transform

INTERPOLATE = "interpolate_pos_encoding"


class Pooled(nn.Module):
    """A model's features: what reaches its emptied classifier, its embedding, its pooled output or its class token.

    Args:
        dropped: The children to remove, such as a text tower.
        heads: The children that classify, which are made to pass their input on.
        is_tower: Whether to ask for `get_image_features`.
        interpolates: Whether to have the position embeddings scaled to the image.
        unmasks: Whether to keep a masked autoencoder's patches in order.
    """

    def __init__(
        self,
        network: Any,
        dropped: Sequence[str] = (),
        heads: Sequence[str] = (),
        is_tower: bool = False,
        interpolates: bool | None = None,
        unmasks: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.dropped, self.heads = network, list(dropped), list(heads)
        self.is_tower, self.unmasks = is_tower, unmasks
        if interpolates is None:
            function = network.get_image_features if is_tower else network.forward
            interpolates = INTERPOLATE in inspect.signature(function).parameters
        self.interpolates = interpolates
        for child in dropped:
            setattr(network, child, None)
        for child in heads:
            setattr(network, child, nn.Flatten())

    def output(self, x: Tensor) -> Any:
        options: dict[str, Any] = {INTERPOLATE: True} if self.interpolates else {}
        if self.unmasks:
            patch = self.network.config.patch_size
            order = torch.arange((x.shape[2] // patch) * (x.shape[3] // patch), device=x.device)
            options["noise"] = order.float().expand(x.shape[0], -1)
        return (self.network.get_image_features if self.is_tower else self.network)(pixel_values=x, **options)

    def forward(self, x: Tensor) -> Tensor:
        output = self.output(x)
        if isinstance(output, Tensor):
            return output
        for field in ("logits", "image_embeds", "pooler_output"):
            if (features := getattr(output, field, None)) is not None:
                return features
        return output.last_hidden_state[:, 0]

    def settings(self) -> dict[str, Any]:
        names = ("dropped", "heads", "is_tower", "interpolates", "unmasks")
        return {
            "class": type(self.network).__name__,
            "config": json.loads(self.network.config.to_json_string(False)),
            "pooled": {name: getattr(self, name) for name in names},
        }


def read_config(name: str) -> Any:
    return _transformers().AutoConfig.from_pretrained(name)


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    config = read_config(name)
    family = f"{name} ({config.model_type})"
    try:
        transform = _transform(name, size)
    except OSError as error:
        raise Unsupported(f"{family} is not an image model, or lacks its preprocessor_config.json") from error
    noise = np.random.default_rng(0).integers(0, 256, (*shape[1:], 3), np.uint8)
    x = transform(Image.fromarray(noise))[None]
    for way in (_own_classifier, _own_pooling, _family_classifier):
        if x.ndim == 4 and (pooled := way(name, config, x)):
            first, second = (run(name, pooled, x).detach() for _ in range(2))
            if first.shape[1] == first.numel() and torch.allclose(first, second, 1e-4, 1e-6):
                return Loaded(pooled, transform, pooled.settings())
    raise Unsupported(
        f"transformers gives no one trained feature vector for an image from {family}: "
        "choose another model, or write a Backbone that pools this one's outputs"
    )


def rebuild(name: str, size: int | None, settings: dict[str, Any]) -> nn.Module:
    transformers = _transformers()
    config = transformers.AutoConfig.for_model(**settings["config"])
    if "class" in settings:
        return Pooled(getattr(transformers, settings["class"])(config), **settings["pooled"])
    dropped = [] if settings["pools"] else ["pooler"]  # Version 1.
    interpolates = config.model_type in ("vit", "deit")
    return Pooled(transformers.AutoModel.from_config(config), dropped, interpolates=interpolates)


def version_1(name: str) -> dict[str, Any]:
    network, missing = _from_pretrained(_transformers().AutoModel, name)
    processor = _transformers().AutoImageProcessor.from_pretrained(name)
    sides = dict(getattr(processor, "crop_size", None) or processor.size)
    return {
        "size": sides.get("height") or sides["shortest_edge"],
        "mean": processor.image_mean,
        "std": processor.image_std,
        "pools": not any("pooler" in key for key in missing),
        "config": json.loads(network.config.to_json_string(False)),
    }


def _transformers() -> Any:
    return import_library("transformers", "huggingface")


def _transform(name: str, size: int | None) -> Transform:
    """The model's image processor, with all of its sizes scaled so that a square image gets the side `size`."""
    processor = _transformers().AutoImageProcessor.from_pretrained(name)
    options: dict[str, Any] = {}

    def transform(image: Image.Image) -> Tensor:
        return processor(images=image, return_tensors="pt", **options)["pixel_values"][0].float()

    if size:
        options["do_resize"] = True
        square = Image.new("RGB", (size, size))
        own = min(transform(square).shape[-2:])
        for key in ("size", "crop_size", "pad_size"):
            if sides := getattr(processor, key, None):
                options[key] = {side: round(length * size / own) for side, length in dict(sides).items() if length}
        if min(transform(square).shape[-2:]) != size:
            raise Unsupported(
                f"the image processor of {name} cannot give {size} pixels: set model.backbone.size to null"
            )
    return transform


def _from_pretrained(kind: Any, name: str, **config: Any) -> tuple[Any, set[str]]:
    """A model, and the names of its weights that the files lack."""
    network, report = kind.from_pretrained(name, output_loading_info=True, dtype=torch.float32, **config)
    return network, set(report["missing_keys"])


def _is_trained(name: str, pooled: Pooled, missing: set[str], x: Tensor) -> bool:
    """Whether the features pass through no random layer. A missing normalisation starts as a plain one."""
    random = {key for key, weight in pooled.network.named_parameters() if key in missing and weight.ndim > 1}
    return not random or random <= set(unused_parameters(pooled.network, run(name, pooled, x)))


def _own_classifier(name: str, config: Any, x: Tensor) -> Pooled | None:
    """For weights that were saved with a classifier."""
    saved_as = [each for each in config.architectures or [] if "ForImageClassification" in each]
    return _classifier_input(name, getattr(_transformers(), saved_as[0]), x) if saved_as else None


def _family_classifier(name: str, config: Any, x: Tensor) -> Pooled | None:
    """For weights with neither a classifier nor a pooling layer."""
    transformers = _transformers()
    has_one = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return _classifier_input(name, transformers.AutoModelForImageClassification, x) if has_one else None


def _classifier_input(name: str, kind: Any, x: Tensor) -> Pooled | None:
    network, missing = _from_pretrained(kind, name)
    bodies = [child for child in network.children() if isinstance(child, _transformers().PreTrainedModel)]
    widths = {
        key: layer.in_features
        for key, child in network.named_children()
        for layer in child.modules()
        if child not in bodies and isinstance(layer, nn.Linear)
    }
    pooled = Pooled(network, heads=list(widths))
    if network.main_input_name != "pixel_values" or not _is_trained(name, pooled, missing, x):
        return None
    features = run(name, pooled, x)
    if set(widths.values()) != {features.shape[-1]}:
        return None
    # Where the body alone gives the same, its layers keep the names that they have under `AutoModel`.
    if len(bodies) == 1 and all(key in widths or child in bodies for key, child in network.named_children()):
        body = Pooled(bodies[0], ["pooler"] if getattr(bodies[0], "pooler", True) is None else [])
        if torch.equal(run(name, body, x).flatten(1), features):
            return body
    return pooled


def _own_pooling(name: str, config: Any, x: Tensor) -> Pooled | None:
    """For weights with no classifier: an image tower's embedding, or the model's pooled output."""
    transformers = _transformers()
    if config.model_type == "vit_mae":
        # The class token, as in the linear probes of "Masked Autoencoders Are Scalable Vision Learners".
        network, missing = _from_pretrained(transformers.AutoModel, name, mask_ratio=0.0)
        pooled = Pooled(network, unmasks=True)
        return pooled if _is_trained(name, pooled, missing, x) else None
    towers = [each for each in config.architectures or [] if each.endswith("VisionModelWithProjection")]
    kind = getattr(transformers, towers[0]) if towers else transformers.AutoModel
    network, missing = _from_pretrained(kind, name)
    is_tower = hasattr(network, "get_image_features")
    if not is_tower and network.main_input_name != "pixel_values":
        return None
    pooled = Pooled(network, is_tower=is_tower)
    features = run(name, pooled, x)
    if is_tower:
        used = dict(network.named_parameters()).keys() - unused_parameters(network, features)
        children = {key.partition(".")[0] for key in used}
        idle = [key for key, child in network.named_children() if key not in children and list(child.parameters())]
        pooled = Pooled(network, idle, is_tower=True)
    elif not towers and getattr(pooled.output(x), "pooler_output", None) is None:
        return None
    return pooled if _is_trained(name, pooled, missing, x) else None
