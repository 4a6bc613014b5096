"""Pretrained backbones by name, each with the input size and normalisation that it was trained with."""

import importlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cl_replay.errors import UsageError, require
from cl_replay.models.backbones import Backbone, MissingWeights

LARGEST_SIZE = 2048


class Pretrained(Backbone):
    """An image network without its classifier. Each batch is scaled and normalised for it, so samples stay small.

    Args:
        name: `timm/NAME`, `torchvision/NAME`, or a model or a folder that Hugging Face's transformers loads.
        size: The side to which images are scaled and centre-cropped. By default the network's own.
    """

    is_pretrained = normalizes_itself = True

    def __init__(self, name: str = "timm/resnet18.a1_in1k", size: int | None = None) -> None:
        require(
            size is None or 0 < size <= LARGEST_SIZE, f"backbone.size runs from 1 to {LARGEST_SIZE}, not {size}"
        )
        self.name, self.size = name, size

    def build(self, shape: Sequence[int]) -> nn.Module:
        return self._build(shape, True, None)

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        return self._build(shape, False, blueprint and json.loads(blueprint))

    def _build(self, shape: Sequence[int], with_weights: bool, blueprint: Any) -> nn.Module:
        require(len(shape) == 3 and shape[0] in (1, 3), f"{self.name} needs grey or RGB images, not {tuple(shape)}")
        home, _, name = self.name.partition("/")
        try:
            if home == "timm":
                network, found = _from_timm(name, self.size, with_weights)
            elif home == "torchvision":
                network, found = _from_torchvision(name, with_weights)
            else:
                network, found = _from_transformers(self.name, with_weights, blueprint)
        except UsageError:
            raise
        except Exception as error:  # Each library has its own for a failed download.
            raise MissingWeights(f"cannot load the backbone {self.name}: {str(error)[:300]}") from error
        blueprint = blueprint or found
        module = nn.Sequential(
            Prepare(shape, self.size or blueprint["size"], blueprint["mean"], blueprint["std"]), network
        )
        module.blueprint = json.dumps(blueprint)  # type: ignore[assignment]
        return module.train()  # As any other new module is; transformers gives its own in evaluation mode.


class Prepare(nn.Module):
    """From pixels between 0 and 1. It scales by two matrix products, which every export format computes alike."""

    down: Tensor
    across: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        _, height, width = shape
        self.scales = (height, width) != (size, size)
        self.register_buffer("down", _scaling(height, min(height, width), size))
        self.register_buffer("across", _scaling(width, min(height, width), size).T.contiguous())
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.scales:
            x = self.down @ x @ self.across
        return (x - self.mean) / self.std  # A grey image becomes three channels here.


def _scaling(length: int, shorter: int, size: int) -> Tensor:
    """Bicubic, so that the shorter side becomes `size`, and then the middle `size` pixels."""
    scaled = round(length * size / shorter)
    matrix = interpolate(torch.eye(length)[None, None], (scaled, length), mode="bicubic", antialias=True)[0, 0]
    return matrix[(scaled - size) // 2 :][:size].clone()


def _library(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this backbone needs {module}: pip install '.[{extra}]' in a clone of cl_replay"
        ) from error


def _from_timm(name: str, size: int | None, with_weights: bool) -> tuple[nn.Module, dict[str, Any]]:
    timm = _library("timm", "timm")
    require(timm.is_model(name), f"timm has no model {name!r}")
    config = timm.get_pretrained_cfg(name)
    sized = {"img_size": size} if size and config.fixed_input_size else {}
    network = timm.create_model(name, pretrained=with_weights, num_classes=0, **sized)
    return network, {"size": config.input_size[-1], "mean": config.mean, "std": config.std}


def _from_torchvision(name: str, with_weights: bool) -> tuple[nn.Module, dict[str, Any]]:
    from torchvision import models

    name, _, version = name.partition(".")
    require(name in models.list_models(models), f"torchvision has no classification model {name!r}")
    versions = models.get_model_weights(name).__members__
    require((version or "DEFAULT") in versions, f"torchvision's {name} has the weights {', '.join(versions)}")
    weights = versions[version or "DEFAULT"]
    # These two build other layers with their weights than without.
    options = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    network = models.get_model(name, weights=weights if with_weights else None, **options)
    if options:
        network.aux_logits, network.aux1, network.aux2, network.AuxLogits = False, None, None, None
    linear = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    require(linear, f"torchvision's {name} has no linear classifier to take off")
    network.set_submodule(linear[-1], nn.Identity())
    prepare = weights.transforms()
    return network, {"size": prepare.crop_size[0], "mean": prepare.mean, "std": prepare.std}


def _from_transformers(name: str, with_weights: bool, blueprint: Any) -> tuple[nn.Module, dict[str, Any]]:
    transformers = _library("transformers", "huggingface")
    if not with_weights:
        config = transformers.AutoConfig.for_model(**blueprint["config"])
        return _Pooled(transformers.AutoModel.from_config(config), blueprint["pools"]), blueprint
    network, loading = transformers.AutoModel.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    require(network.main_input_name == "pixel_values", f"{name} is not an image model")
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    sides = dict(getattr(prepare, "crop_size", None) or prepare.size)
    # A pooling layer that the published weights lack would be a random one.
    pools = not any("pooler" in key for key in loading["missing_keys"])
    found = {
        "size": sides.get("height") or sides["shortest_edge"],
        "mean": prepare.image_mean,
        "std": prepare.image_std,
    }
    return _Pooled(network, pools), {
        **found,
        "pools": pools,
        "config": json.loads(network.config.to_json_string(False)),
    }


class _Pooled(nn.Module):
    """A transformers model's pooled output, or else its class token."""

    def __init__(self, network: Any, pools: bool) -> None:
        super().__init__()
        self.network, self.pools = network, pools
        self.options = {"interpolate_pos_encoding": True} if network.config.model_type in ("vit", "deit") else {}
        if not pools:
            network.pooler = None

    def forward(self, x: Tensor) -> Tensor:
        output = self.network(pixel_values=x, **self.options)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled
