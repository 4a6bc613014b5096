"""The image models of Hugging Face's transformers, and the image towers of its models of images and text."""

import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cl_replay.errors import UsageError, require
from cl_replay.models.libraries.base import (
    WRONG_SIZE,
    Blueprint,
    Loaded,
    Transform,
    failing_as,
    import_library,
    unused_parameters,
)

INTERPOLATE = "interpolate_pos_encoding"


class Pooled(nn.Module):
    """Wraps a transformers model so that it returns one feature vector for each image.

    That vector is the first of these that the model has: the input of its classifier, its image embedding, its
    pooled output, or its class token.

    Args:
        network: The model.
        dropped: The names of the children to remove, such as a text tower.
        heads: The names of the children that classify. They are replaced by layers that pass their input on.
    """

    def __init__(self, network: Any, dropped: Sequence[str], heads: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        for child in dropped:
            setattr(network, child, None)
        for child in heads:
            setattr(network, child, nn.Flatten())

    def forward(self, x: Tensor, may_use_class_token: bool = True) -> Tensor | None:
        run = getattr(self.network, "get_image_features", self.network.forward)
        options = {INTERPOLATE: True} if INTERPOLATE in inspect.signature(run).parameters else {}
        output = run(pixel_values=x, **options)
        if isinstance(output, Tensor):
            return output
        for field in ("logits", "image_embeds", "pooler_output"):
            if field in output:
                return output[field]
        return output.last_hidden_state[:, 0] if may_use_class_token else None


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    """Tries the model's classes in turn, and takes the first whose features need no untrained layer."""
    transform = _transform(name, size)
    x = transform(Image.new("RGB", (shape[2], shape[1])))[None]
    for kind in _classes(name):
        network, missing = from_pretrained(kind, name)
        is_classifier = "Classification" in kind
        widths = _classifier_widths(network) if is_classifier else {}
        children = {"dropped": [key for key, _ in network.named_children() if "text_" in key], "heads": [*widths]}
        pooled = Pooled(network, **children)
        with failing_as(WRONG_SIZE):
            features = pooled(x, may_use_class_token=False)
        is_vector = features is not None and features.numel() == features.shape[1]
        if not is_vector or (is_classifier and set(widths.values()) != {features.numel()}):
            continue
        # A missing normalisation is harmless, since it starts as a plain one.
        random = {key for key, weight in network.named_parameters() if key in missing and weight.ndim > 1}
        if not random or random <= set(unused_parameters(network, features)):
            return pooled, transform, {**describe_model(network), "pooled": children}
    raise UsageError("transformers gives no one trained feature vector for an image: write a Backbone that pools")


def rebuild(name: str, settings: Blueprint) -> nn.Module:
    return Pooled(rebuild_model(settings), settings["pooled"]["dropped"], settings["pooled"]["heads"])


def from_pretrained(kind: str, name: str) -> tuple[Any, set[str]]:
    """Loads a model of the class `kind`. Returns it, and the names of the weights that its files lack."""
    model_class = getattr(import_library("transformers"), kind)
    network, report = model_class.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    return network, report["missing_keys"]


def describe_model(network: Any) -> Blueprint:
    return {"class": type(network).__name__, "config": json.loads(network.config.to_json_string(False))}


def rebuild_model(settings: Blueprint) -> nn.Module:
    """Builds the model that `describe_model` described. If no class is named, `AutoModel` chooses it."""
    transformers = import_library("transformers")
    create = getattr(transformers, settings["class"]) if "class" in settings else transformers.AutoModel.from_config
    return create(transformers.AutoConfig.for_model(**settings["config"]))


def _classes(name: str) -> list[str]:
    """Returns the classes to try: the saved one if it pools, then the bare model, then its family's classifier."""
    transformers = import_library("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type == "vit_mae":
        return ["ViTForImageClassification"]  # It takes these weights, and hides no patch.
    pooling = "ForImageClassification|VisionModelWithProjection"
    classes = [*(each for each in config.architectures or [] if re.search(pooling, each)), "AutoModel"]
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        classes.append("AutoModelForImageClassification")
    return classes


def _classifier_widths(network: nn.Module) -> dict[str, int]:
    """Returns the number of features that each classifying child takes.

    These are the children with a linear layer, apart from the body, which is a transformers model itself.
    """
    return {
        key: layer.in_features
        for key, child in network.named_children()
        for layer in child.modules()
        if isinstance(layer, nn.Linear) and not hasattr(child, "from_pretrained")
    }


def _transform(name: str, size: int | None) -> Transform:
    """Returns the model's image processor, with its sizes scaled so that a square image gets the side `size`."""
    processor = import_library("transformers").AutoImageProcessor.from_pretrained(name)
    options: dict[str, Any] = {}

    def transform(image: Image.Image) -> Tensor:
        return processor(images=image, return_tensors="pt", **options)["pixel_values"][0].float()

    def side() -> int:
        return min(transform(Image.new("RGB", (size, size))).shape[-2:])  # type: ignore[arg-type]

    if size:
        options["do_resize"] = True
        own = side()
        for key in ("size", "crop_size", "pad_size"):
            if sides := getattr(processor, key, None):
                options[key] = {axis: round(length * size / own) for axis, length in dict(sides).items() if length}
        require(side() == size, f"its image processor cannot give {size} pixels: set model.backbone.size to null")
    return transform
