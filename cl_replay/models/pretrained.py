"""Pretrained backbones by name, each with the preprocessing and pooling that it was trained with."""

import copy
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cl_replay.errors import UsageError, require
from cl_replay.models.backbones import Backbone, MissingWeights
from cl_replay.models.libraries import from_timm, from_torchvision, from_transformers
from cl_replay.models.libraries.base import Unsupported, import_library, one_line, run, unused_parameters
from cl_replay.models.preprocessing import Prepare, Preprocess, measure

LARGEST_SIZE = 2048
BLUEPRINT_VERSION = 2
LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}


class Pretrained(Backbone):
    """An image network without its classifier. Each batch is scaled and normalised for it, so samples stay small.

    Args:
        name: `timm/NAME`, `torchvision/NAME`, or any other name or folder that timm or transformers loads.
        size: The side of the network's input. By default its own.
    """

    is_pretrained = normalizes_itself = True
    _is_for_checkpoint = False
    _blueprint: str | None = None

    def __init__(self, name: str = "timm/resnet18.a1_in1k", size: int | None = None) -> None:
        require(
            size is None or 0 < size <= LARGEST_SIZE, f"backbone.size runs from 1 to {LARGEST_SIZE}, not {size}"
        )
        self.name, self.size = name, size

    def build(self, shape: Sequence[int]) -> nn.Module:
        require(len(shape) == 3 and shape[0] in (1, 3), f"{self.name} needs grey or RGB images, not {tuple(shape)}")
        try:
            module, blueprint = self._rebuild(shape) if self._is_for_checkpoint else self._load(shape)
        except UsageError:
            raise
        except Exception as error:  # Each library has its own for a failed download.
            raise MissingWeights(f"cannot load the backbone {self.name}: {one_line(error)}") from error
        # DDP waits for a gradient for every parameter that asks for one, such as DINOv2's mask token.
        for name in blueprint.get("unused", []):
            module.get_parameter(name).requires_grad_(False)
        module.blueprint = self._blueprint or json.dumps(blueprint)  # type: ignore[assignment]
        return module.train()  # As any other new module is.

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        twin = copy.copy(self)
        twin._is_for_checkpoint, twin._blueprint = True, blueprint
        return twin.build(shape)  # A subclass adds its own layers there.

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _load(self, shape: Sequence[int]) -> tuple[nn.Module, dict[str, Any]]:
        library, name = _locate(self.name)
        network, transform, settings = LIBRARIES[library].load(name, self.size, shape)
        try:
            with torch.device("cpu"):
                preprocessing = measure(transform, *shape[1:])
        except UsageError as error:
            raise Unsupported(
                f"{self.name} cannot be run as it was trained, since {error}: choose another, or write a Backbone"
            ) from error
        module = nn.Sequential(Preprocess(shape, **preprocessing), network)
        features = run(self.name, network, module[0](torch.zeros(1, *shape)))
        return module, {
            "version": BLUEPRINT_VERSION,
            "library": library,
            "network": settings,
            "preprocessing": preprocessing,
            "unused": unused_parameters(module, features),
        }

    def _rebuild(self, shape: Sequence[int]) -> tuple[nn.Module, dict[str, Any]]:
        prefix, _, name = self.name.partition("/")
        library, name = (prefix, name) if prefix in ("timm", "torchvision") else ("transformers", self.name)
        blueprint = json.loads(self._blueprint) if self._blueprint else LIBRARIES[library].version_1(name)
        version = blueprint.get("version", 1)
        require(version <= BLUEPRINT_VERSION, "this checkpoint's backbone is from a later cl_replay: update it")
        if version == 1:
            network = LIBRARIES[library].rebuild(name, self.size, blueprint)
            prepare = Prepare(shape, self.size or blueprint["size"], blueprint["mean"], blueprint["std"])
            return nn.Sequential(prepare, network), blueprint
        network = LIBRARIES[blueprint["library"]].rebuild(name, self.size, blueprint["network"])
        return nn.Sequential(Preprocess(shape, **blueprint["preprocessing"]), network), blueprint


def _locate(name: str) -> tuple[str, str]:
    """The library that loads `name`, and what that library calls it."""
    prefix, _, rest = name.partition("/")
    if prefix in ("timm", "torchvision"):
        return prefix, rest
    if name.lower().startswith(from_timm.SOURCES):
        return "timm", name
    if (config := Path(name, "config.json").expanduser()).is_file():
        saved = json.loads(config.read_bytes())
        is_timms = "architecture" in saved and saved.get("model_type") in (None, "timm_wrapper")
        return ("timm", f"local-dir:{config.parent}") if is_timms else ("transformers", str(config.parent))
    if name.startswith((".", "/", "~")):
        raise MissingWeights(f"cannot load the backbone {name}: there is no file at {config}")
    if "/" not in name:
        require(
            not from_torchvision.has_model(name),
            f"say whose {name} you mean: model.backbone.name torchvision/{name}, or timm/{name} if timm has one",
        )
        if importlib.util.find_spec("timm") and import_library("timm", "timm").is_model(name):
            return "timm", name
    is_timms = from_transformers.read_config(name).model_type == "timm_wrapper"
    return ("timm", f"hf-hub:{name}") if is_timms else ("transformers", name)
