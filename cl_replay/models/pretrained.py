"""Pretrained backbones by name, each with the preprocessing and pooling that it was trained with."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
from torch import nn

from cl_replay.errors import require
from cl_replay.models.libraries import from_timm, from_torchvision, from_transformers, version_1
from cl_replay.models.libraries.base import WRONG_SIZE, Blueprint, LibraryBackbone, failing_as, unused_parameters
from cl_replay.models.preprocessing import Preprocess, measure
from cl_replay.settings.type_checks import Range

LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}


class Pretrained(LibraryBackbone):
    """A pretrained image network from timm, torchvision or transformers, without its classifier.

    Each batch is scaled, cropped and normalised on the device, as the network's library does for evaluation. The
    stored samples therefore keep their own size. They must be grey or RGB images of bytes, or of floats from 0 to
    1.

    Args:
        name: `timm/NAME`, `torchvision/NAME`, timm's `hf-hub:OWNER/NAME`, a transformers model's `OWNER/NAME`, or
            the folder of a timm or transformers model.
        size: The shorter side of the network's input, in pixels. By default it is the size that the library uses.

    Example:
        ```python
        from cl_replay.models import Pretrained
        from cl_replay.training import Classifier

        model = Classifier(backbone=Pretrained("timm/resnet18.a1_in1k", size=128), freeze_backbone=True)
        ```
    """

    normalizes_itself = True
    blueprint_version = 2

    def __init__(
        self, name: str = "timm/resnet18.a1_in1k", size: Annotated[int | None, Range(above=0, at_most=2048)] = None
    ) -> None:
        self.name, self.size = name, size

    def load(self, shape: Sequence[int]) -> tuple[nn.Module, Blueprint]:
        require(len(shape) == 3 and shape[0] in (1, 3), f"it needs grey or RGB images, not {tuple(shape)}")
        library, name = _locate(self.name)
        network, transform, settings = LIBRARIES[library].load(name, self.size, shape)
        with torch.device("cpu"):
            preprocessing = measure(transform, *shape[1:])
        module = nn.Sequential(Preprocess(shape, **preprocessing), network).eval()
        with failing_as(WRONG_SIZE):
            unused = unused_parameters(module, module(torch.zeros(1, *shape)))
        return module, {"library": library, "network": settings, "preprocessing": preprocessing, "unused": unused}

    def rebuild(self, shape: Sequence[int], blueprint: Blueprint) -> nn.Module:
        if "version" not in blueprint:
            return version_1.rebuild(self.name, self.size, shape, blueprint)
        network = LIBRARIES[blueprint["library"]].rebuild(self.name.partition("/")[2], blueprint["network"])
        return nn.Sequential(Preprocess(shape, **blueprint["preprocessing"]), network)


def _locate(name: str) -> tuple[str, str]:
    """Returns the library that loads `name`, and the name to give to that library."""
    prefix, _, rest = name.partition("/")
    if prefix in ("timm", "torchvision"):
        return prefix, rest
    if (config := Path(name, "config.json").expanduser()).is_file():
        is_timms = "architecture" in json.loads(config.read_bytes())
        return ("timm", f"local-dir:{config.parent}") if is_timms else ("transformers", str(config.parent))
    if ":" in prefix:
        return "timm", name
    is_on_hub = rest and prefix.strip(".~")
    require(is_on_hub, f"there is no file at {config}. A library's network is timm/NAME or torchvision/NAME")
    return "transformers", name
