"""torchvision's classification networks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models

from cl_replay.errors import require
from cl_replay.models.libraries.base import Loaded


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    weights = _weights(name)
    transform = weights.transforms()
    if size:
        resize_size = round(transform.resize_size[0] * size / transform.crop_size[0])
        transform = weights.transforms(crop_size=size, resize_size=resize_size)
    return Loaded(_create(name, weights), transform, {"weights": weights.name})


def rebuild(name: str, size: int | None, settings: dict[str, Any]) -> nn.Module:
    # The default weights may be others in another version of torchvision.
    return _create(f"{name.partition('.')[0]}.{settings['weights']}" if "weights" in settings else name, None)


def version_1(name: str) -> dict[str, Any]:
    transform = _weights(name).transforms()
    return {"size": transform.crop_size[0], "mean": transform.mean, "std": transform.std}


def has_model(name: str) -> bool:
    architecture, _, version = name.partition(".")
    return architecture in models.list_models(models) and (version or "DEFAULT") in _versions(architecture)


def _versions(architecture: str) -> Any:
    return models.get_model_weights(architecture).__members__


def _weights(name: str) -> Any:
    architecture, _, version = name.partition(".")
    require(has_model(architecture), f"torchvision has no classification model {architecture!r}")
    versions = _versions(architecture)
    require(has_model(name), f"torchvision's {architecture} has the weights {', '.join(versions)}")
    return versions[version or "DEFAULT"]


def _create(name: str, weights: Any) -> nn.Module:
    architecture, min_size = name.partition(".")[0], _weights(name).meta["min_size"]
    has_auxiliary_heads = architecture in ("googlenet", "inception_v3")
    # What torchvision sets only when it is given weights.
    options: dict[str, Any] = {"transform_input": True, "init_weights": False} if has_auxiliary_heads else {}
    if architecture.startswith("vit_"):
        options["image_size"] = min_size[0]
    network = models.get_model(architecture, weights=weights, **options)
    if has_auxiliary_heads:
        network.aux_logits, network.aux1, network.aux2, network.AuxLogits = False, None, None, None
    linear = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    require(linear, f"torchvision's {architecture} has no linear classifier to take off")
    network.set_submodule(linear[-1], nn.Identity())
    return network
