"""torchvision's classification networks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models

from cl_replay.errors import require, require_choice
from cl_replay.models.libraries.base import Blueprint, Loaded


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    architecture, _, version = name.partition(".")
    require_choice("torchvision's classification model", architecture, models.list_models(models))
    versions = models.get_model_weights(architecture).__members__
    require_choice("its weights", version or "DEFAULT", versions)
    weights = versions[version or "DEFAULT"]
    transform = weights.transforms()
    if size:
        resize_size = round(transform.resize_size[0] * size / transform.crop_size[0])
        transform = weights.transforms(crop_size=size, resize_size=resize_size)
    settings = {"weights": weights.name}  # The default may be another in a later torchvision.
    return rebuild(name, settings, weights), transform, settings


def rebuild(name: str, settings: Blueprint, weights: Any = None) -> nn.Module:
    architecture = name.partition(".")[0]
    has_auxiliary_heads = architecture in ("googlenet", "inception_v3")
    # torchvision sets these options by itself only when it is given weights.
    options: dict[str, Any] = {"transform_input": True, "init_weights": False} if has_auxiliary_heads else {}
    if architecture.startswith("vit_"):
        options["image_size"] = models.get_model_weights(architecture)[settings["weights"]].meta["min_size"][0]
    network = models.get_model(architecture, weights=weights, **options)
    if has_auxiliary_heads:
        network.aux_logits = network.aux1 = network.aux2 = network.AuxLogits = None
    linear = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    require(linear, "it has no linear classifier to take off")
    network.set_submodule(linear[-1], nn.Identity())
    return network
