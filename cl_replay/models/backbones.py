"""Backbones are described before the data is known, and built for its shape."""

import copy
import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation

from cl_replay.common.limits import MAX_PARAMETERS
from cl_replay.errors import UsageError, require
from cl_replay.settings.description import Configurable, import_object
from cl_replay.settings.type_checks import Range


class MissingWeights(UsageError):
    """A backbone cannot be loaded. A run that goes on from a checkpoint does not need it to be."""


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turns any error into one line. Libraries have many classes for a failed download or a wrong size."""
    try:
        yield
    except Exception as error:
        raise MissingWeights(f"{problem}: {textwrap.shorten(str(error) or repr(error), 400)}") from error


class Backbone(Configurable, ABC):
    is_pretrained = False
    normalizes_itself = False
    """Whether it takes pixels from 0 to 1 in place of standardised samples."""
    _is_for_checkpoint = False
    _blueprint: str | None = None

    @abstractmethod
    def build(self, shape: Sequence[int]) -> nn.Module:
        """A module from batches of samples of `shape` to features."""

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        """The same module, for weights that will be replaced. `blueprint` is that attribute of the saved one."""
        twin = copy.copy(self)
        twin._is_for_checkpoint, twin._blueprint = True, blueprint
        return twin.build(shape)  # A subclass adds its own layers there.


class ResNet18(Backbone):
    """ResNet-18 without its last layer.

    Args:
        stem: A 3x3 convolution as is usual on CIFAR, the same with stride 2, or ImageNet's 7x7 with pooling.
        width: The channels of the first block; there are 8 times as many features.
    """

    def __init__(
        self,
        stem: Literal["3x3", "3x3-stride2", "7x7"] = "3x3",
        width: Annotated[int, Range(above=0, at_most=1024)] = 64,
    ) -> None:
        self.stem = stem
        self.width = width

    def build(self, shape: Sequence[int]) -> nn.Module:
        kernel, stride = {"3x3": (3, 1), "3x3-stride2": (3, 2), "7x7": (7, 2)}[self.stem]
        layers = [*Conv2dNormActivation(_channels(shape), self.width, kernel, stride)]
        if self.stem == "7x7":
            layers.append(nn.MaxPool2d(3, 2, 1))
        layers += [BasicBlock(self.width, self.width) for _ in range(2)]
        for narrow, wide in pairwise(self.width * factor for factor in (1, 2, 4, 8)):
            shortcut = Conv2dNormActivation(narrow, wide, 1, 2, activation_layer=None)
            layers += [BasicBlock(narrow, wide, 2, shortcut), BasicBlock(wide, wide)]
        network = _pooled(layers)
        # On CPU, torch's strided 1x1 convolution corrupts memory in this faster layout when its channels do not
        # fill a vector register.
        return network.to(memory_format=torch.channels_last) if self.width >= 16 else network


class ResNet32(Backbone):
    """The CIFAR network of "Deep Residual Learning for Image Recognition", whose shortcuts have no parameters."""

    def build(self, shape: Sequence[int]) -> nn.Module:
        layers = [*Conv2dNormActivation(_channels(shape), 16)]
        for narrow, wide in pairwise([16, 16, 32, 64]):
            layers.append(BasicBlock(narrow, wide, wide // narrow, _Widen() if wide > narrow else None))
            layers += [BasicBlock(wide, wide) for _ in range(4)]
        network = _pooled(layers)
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

    def __init__(
        self,
        widths: Annotated[tuple[int, int, int], Range(above=0, at_most=4096)] = (32, 64, 256),
        features: Annotated[int, Range(above=0, at_most=16_384)] = 1024,
    ) -> None:
        self.widths, self.features = widths, features

    def build(self, shape: Sequence[int]) -> nn.Module:
        block = partial(Conv2dNormActivation, activation_layer=nn.SiLU, inplace=False)
        layers = [*block(_channels(shape), self.widths[0], 4, 2)]
        require(min(shape[1:]) >= 8, f"ResNet7 needs images of 8 x 8 or more, not of shape {tuple(shape)}: use MLP")
        for narrow, wide in pairwise(self.widths):
            convolution, *activation = block(narrow, wide)
            layers += [convolution, nn.MaxPool2d(2), *activation, _Residual(*block(wide, wide))]
        layers += block(self.widths[-1], self.features, 1)
        return _pooled(layers).to(memory_format=torch.channels_last)


def _channels(shape: Sequence[int]) -> int:
    require(len(shape) == 3, f"a ResNet needs images, not samples of shape {tuple(shape)}: use MLP")
    return shape[0]


def _pooled(layers: list[nn.Module]) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class MLP(Backbone):
    """Fully connected layers with ReLU.

    Args:
        hidden: The layers' widths.
        dropout: The probability of dropping a hidden unit.
        frequencies: Give the first layer each input's sine and cosine at this many learned frequencies too. That
            helps with a table's numbers, such as an hour of the day, whose effect is far from linear.
    """

    def __init__(
        self,
        hidden: Annotated[Sequence[int], Range(above=0)] = (400, 400),
        dropout: Annotated[float, Range(at_least=0, below=1)] = 0.0,
        frequencies: Annotated[int | None, Range(above=0, at_most=256)] = None,
    ) -> None:
        self.hidden = hidden
        self.dropout = dropout
        self.frequencies = frequencies

    def build(self, shape: Sequence[int]) -> nn.Module:
        inputs, count = math.prod(shape), self.frequencies or 0
        layers: list[nn.Module] = [_Periodic(inputs, count) if count else nn.Flatten()]
        widths = list(pairwise([inputs * (1 + 2 * count), *self.hidden]))
        size = sum(map(math.prod, widths))
        require(size <= MAX_PARAMETERS, f"backbone.hidden gives {size:,} weights; the limit is {MAX_PARAMETERS:,}")
        for before, after in widths:
            layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
            if self.dropout:
                layers.append(nn.Dropout(self.dropout))
        return nn.Sequential(*layers)


class _Periodic(nn.Module):
    """After "On Embeddings for Numerical Features in Tabular Deep Learning".

    Each input's values lie together, and are 0 where it is 0. So a table's inputs can grow.
    """

    def __init__(self, inputs: int, count: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(1.5 * torch.randn(inputs, count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(1)[:, :, None]
        angles = x * self.frequencies
        return torch.cat([x, angles.sin(), angles.cos() - 1], 2).flatten(1)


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
        create = import_object("backbone.path", self.path)
        with failing_as(f"cannot load the backbone {self.path}"):
            module = create(**self.args)
            if self.weights and not self._is_for_checkpoint:
                with failing_as("backbone.weights must be a file with its state dict"):
                    module.load_state_dict(torch.load(Path(self.weights).expanduser(), "cpu", weights_only=True))
            if self.drop:
                module.set_submodule(self.drop, nn.Identity(), strict=True)
        return module
