"""Backbones are described before the data is known, and built for its shape."""

import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from cl_replay.errors import UsageError, require
from cl_replay.limits import MAX_PARAMETERS
from cl_replay.settings import Configurable, import_object


class MissingWeights(UsageError):
    """A run that goes on from a checkpoint does not need them."""


class Backbone(Configurable, ABC):
    is_pretrained = False
    normalizes_itself = False
    """Whether it takes pixels from 0 to 1 in place of standardised samples."""

    @abstractmethod
    def build(self, shape: Sequence[int]) -> nn.Module:
        """A module from batches of samples of `shape` to features."""

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        """The same module, for weights that will be replaced. `blueprint` is that attribute of the saved one."""
        return self.build(shape)


class ResNet18(Backbone):
    """ResNet-18 without its last layer.

    Args:
        stem: A 3x3 convolution as is usual on CIFAR, the same with stride 2, or ImageNet's 7x7 with pooling.
        width: The channels of the first block; there are 8 times as many features.
    """

    def __init__(self, stem: Literal["3x3", "3x3-stride2", "7x7"] = "3x3", width: int = 64) -> None:
        require(0 < width <= 1024, f"backbone.width runs from 1 to 1024, not {width}")
        self.stem = stem
        self.width = width

    def build(self, shape: Sequence[int]) -> nn.Module:
        require(len(shape) == 3, f"ResNet18 needs images, not samples of shape {tuple(shape)}: use MLP")
        kernel, stride = {"3x3": (3, 1), "3x3-stride2": (3, 2), "7x7": (7, 2)}[self.stem]
        layers: list[nn.Module] = [
            nn.Conv2d(shape[0], self.width, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(self.width),
            nn.ReLU(inplace=True),
        ]
        if self.stem == "7x7":
            layers.append(nn.MaxPool2d(3, 2, 1))
        layers += [BasicBlock(self.width, self.width), BasicBlock(self.width, self.width)]
        for narrow in (self.width, 2 * self.width, 4 * self.width):
            wide = 2 * narrow
            shortcut = nn.Sequential(nn.Conv2d(narrow, wide, 1, 2, bias=False), nn.BatchNorm2d(wide))
            layers += [BasicBlock(narrow, wide, 2, shortcut), BasicBlock(wide, wide)]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        # On CPU, torch's strided 1x1 convolution corrupts memory in this faster layout when its channels do not
        # fill a vector register.
        return network.to(memory_format=torch.channels_last) if self.width >= 16 else network


class ResNet32(Backbone):
    """The CIFAR network of "Deep Residual Learning for Image Recognition", whose shortcuts have no parameters."""

    def build(self, shape: Sequence[int]) -> nn.Module:
        require(len(shape) == 3, f"ResNet32 needs images, not samples of shape {tuple(shape)}: use MLP")
        layers: list[nn.Module] = [
            nn.Conv2d(shape[0], 16, 3, 1, 1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
        ]
        for narrow, wide in ((16, 16), (16, 32), (32, 64)):
            layers.append(BasicBlock(narrow, wide, wide // narrow, _Widen() if wide > narrow else None))
            layers += [BasicBlock(wide, wide) for _ in range(4)]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        return network.to(memory_format=torch.channels_last)


class _Widen(nn.Module):
    """Every second pixel, with as many channels of zeros again."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


class ResNet7(Backbone):
    """A shallow network for small images, which shrinks them early and so learns much for its arithmetic.

    A stride-2 stem is followed by two stages, each a pooled convolution and a residual one, and a 1x1 convolution.

    Args:
        widths: The channels of the stem and of the two stages.
        features: Those of the last convolution.
    """

    def __init__(self, widths: tuple[int, int, int] = (32, 64, 256), features: int = 1024) -> None:
        require(all(0 < width <= 4096 for width in widths), f"backbone.widths run from 1 to 4,096, not {widths}")
        require(0 < features <= 16_384, f"backbone.features runs from 1 to 16,384, not {features}")
        self.widths, self.features = widths, features

    def build(self, shape: Sequence[int]) -> nn.Module:
        is_image = len(shape) == 3 and min(shape[1:]) >= 8
        require(is_image, f"ResNet7 needs images of 8 x 8 or more, not samples of shape {tuple(shape)}: use MLP")
        layers = [nn.Conv2d(shape[0], self.widths[0], 4, 2, 1, bias=False), *_activation(self.widths[0])]
        for narrow, wide in pairwise(self.widths):
            layers += [nn.Conv2d(narrow, wide, 3, 1, 1, bias=False), nn.MaxPool2d(2), *_activation(wide)]
            layers.append(_Residual(nn.Conv2d(wide, wide, 3, 1, 1, bias=False), *_activation(wide)))
        layers += [nn.Conv2d(self.widths[-1], self.features, 1, bias=False), *_activation(self.features)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(memory_format=torch.channels_last)


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.SiLU()]


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class MLP(Backbone):
    """Fully connected layers with ReLU.

    Args:
        hidden: The layers' widths.
        dropout: The probability of dropping a hidden unit.
    """

    def __init__(self, hidden: Sequence[int] = (400, 400), dropout: float = 0.0) -> None:
        require(all(width > 0 for width in hidden), f"backbone.hidden must be above 0, not {hidden}")
        require(0 <= dropout < 1, f"backbone.dropout must be from 0 to below 1, not {dropout}")
        self.hidden = hidden
        self.dropout = dropout

    def build(self, shape: Sequence[int]) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        widths = list(zip([math.prod(shape), *self.hidden], self.hidden, strict=False))
        size = sum(map(math.prod, widths))
        require(size <= MAX_PARAMETERS, f"backbone.hidden gives {size:,} weights; the limit is {MAX_PARAMETERS:,}")
        for before, after in widths:
            layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
            if self.dropout:
                layers.append(nn.Dropout(self.dropout))
        return nn.Sequential(*layers)


class Imported(Backbone):
    """A network from any class or function, such as `torchvision.models.resnet18`.

    Args:
        path: What to call.
        args: Its arguments, such as `{weights: DEFAULT}`.
        weights: A file with a state dict to load into it.
        drop: A layer to remove once the weights are loaded, such as `fc`.
    """

    def __init__(
        self,
        path: str,
        args: dict[str, Any] | None = None,
        weights: str | None = None,
        drop: str | None = None,
    ) -> None:
        self.path = path
        self.args = args or {}
        self.weights = weights
        self.drop = drop
        self.is_pretrained = bool(weights or self.args.get("weights") or self.args.get("pretrained"))

    def build(self, shape: Sequence[int]) -> nn.Module:
        if self.weights and not Path(self.weights).expanduser().is_file():
            raise MissingWeights(f"backbone.weights: there is no file at {self.weights}")
        return self._build(self.weights)

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        return self._build(None) if type(self).build is Imported.build else self.build(shape)

    def _build(self, weights: str | None) -> nn.Module:
        create = import_object("backbone.path", self.path)
        try:
            module = create(**self.args)
            if weights:
                module.load_state_dict(torch.load(Path(weights).expanduser(), "cpu", weights_only=True))
            if self.drop:
                module.set_submodule(self.drop, nn.Identity(), strict=True)
        except (pickle.UnpicklingError, EOFError) as error:
            raise UsageError(f"backbone.weights: {self.weights} does not hold a plain state dict") from error
        except (TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(f"backbone {self.path}: {error}") from error
        return module
