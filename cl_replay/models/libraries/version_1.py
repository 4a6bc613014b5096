"""Image networks from blueprints of version 1, which checkpoints of earlier releases hold."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cl_replay.models.libraries import from_torchvision, from_transformers
from cl_replay.models.libraries.base import Blueprint, import_library


class Prepare(nn.Module):
    """Scales an image to a square and normalises it. The checkpoint supplies the values of the buffers."""

    down: Tensor
    across: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], size: int, channels: int) -> None:
        super().__init__()
        self.down, self.across = nn.Buffer(torch.eye(size, shape[1])), nn.Buffer(torch.eye(shape[2], size))
        self.mean, self.std = (nn.Buffer(torch.ones(channels, 1, 1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return (self.down @ x @ self.across - self.mean) / self.std


def rebuild(name: str, size: int | None, shape: Sequence[int], blueprint: Blueprint) -> nn.Module:
    library, _, name = name.partition("/")
    if library == "timm":
        timm = import_library("timm", "timm")
        img_size = size if timm.get_pretrained_cfg(name).fixed_input_size else None
        network = timm.create_model(name, num_classes=0, img_size=img_size)
    elif library == "torchvision":
        network = from_torchvision.rebuild(name, {"weights": name.partition(".")[2] or "DEFAULT"})
    else:
        dropped = [] if blueprint["pools"] else ["pooler"]
        network = from_transformers.Pooled(from_transformers.rebuild_model(blueprint), dropped, [])
    return nn.Sequential(Prepare(shape, size or blueprint["size"], len(blueprint["mean"])), network)
