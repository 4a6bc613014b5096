"""What the backbones from libraries share."""

import importlib
import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.models.backbones import Backbone, failing_as

Blueprint = dict[str, Any]
"""Everything that is needed to build a network again without its files. It can be written as JSON."""
Transform = Callable[[Image.Image], Tensor]
"""A library's own preprocessing, from an RGB image to its network's input."""
Loaded = tuple[nn.Module, Transform, Blueprint]
"""A network that maps its input to features, its transform, and the settings that `rebuild` takes."""
WRONG_SIZE = "if it takes images of one size only, set model.backbone.size to null"


class LibraryBackbone(Backbone):
    """A backbone that a library loads by name. Checkpoints hold its blueprint, so they open with no download."""

    is_pretrained = True
    name: str
    blueprint_version: int

    @abstractmethod
    def load(self, shape: Sequence[int]) -> tuple[nn.Module, Blueprint]:
        """Returns the pretrained network and its blueprint, which lists the `unused` parameters."""

    @abstractmethod
    def rebuild(self, shape: Sequence[int], blueprint: Blueprint) -> nn.Module:
        """Returns the network that the blueprint describes, with random weights."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def build(self, shape: Sequence[int]) -> nn.Module:
        """Returns the pretrained network. A subclass can change it after calling `super().build(shape)`.

        Args:
            shape: The shape of one sample.
        """
        with failing_as(f"cannot load the backbone {self.name}"):
            if self._blueprint:
                blueprint = json.loads(self._blueprint)
                require(blueprint.get("version", 1) <= self.blueprint_version, "it is from a later cl_replay")
                module = self.rebuild(shape, blueprint)
            else:
                module, blueprint = self.load(shape)
                blueprint = {"version": self.blueprint_version} | blueprint
        # DDP waits for a gradient for every parameter that asks for one, such as DINOv2's mask token.
        for name in blueprint.get("unused", []):
            module.get_parameter(name).requires_grad_(False)
        module.blueprint = self._blueprint or json.dumps(blueprint)  # type: ignore[assignment]
        return module.train()  # As any other new module is.


def import_library(module: str, extra: str = "huggingface") -> Any:
    with failing_as(f"it needs {module}, so run pip install '.[{extra}]' in a clone of cl_replay"):
        return importlib.import_module(module)


def unused_parameters(network: nn.Module, features: Tensor) -> list[str]:
    """Returns the names of the parameters that `features` do not depend on."""
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(features.sum(), list(trained.values()), allow_unused=True)
    return [name for name, gradient in zip(trained, gradients, strict=True) if gradient is None]
