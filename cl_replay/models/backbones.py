"""The built-in backbones. Each holds only settings, and builds its network once the samples' shape is known."""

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
    """A backbone cannot be loaded. A run that starts from a checkpoint can go on, since that holds the weights."""


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turns any error into a one-line `MissingWeights`, since each library raises its own kinds of error."""
    try:
        yield
    except Exception as error:
        raise MissingWeights(f"{problem}: {textwrap.shorten(str(error) or repr(error), 400)}") from error


class Backbone(Configurable, ABC):
    """The base class of backbones, which turn samples into features.

    A backbone holds only settings. The classifier calls `build` once it knows the shape of the samples. Subclass
    this when your network depends on that shape.

    Attributes:
        is_pretrained: Whether `build` returns a network with trained weights.
        normalizes_itself: Whether the network takes pixels from 0 to 1, in place of standardised samples.

    Example:
        ```python
        import math

        from torch import nn

        from cl_replay.models import Backbone

        class OneLayer(Backbone):
            def __init__(self, width: int = 100):
                self.width = width

            def build(self, shape):
                return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), self.width), nn.ReLU())
        ```
    """

    is_pretrained = False
    normalizes_itself = False
    _is_for_checkpoint = False
    _blueprint: str | None = None

    @abstractmethod
    def build(self, shape: Sequence[int]) -> nn.Module:
        """Returns a new module that maps a batch of samples to one tensor of features.

        Args:
            shape: The shape of one sample, with the channels first.
        """

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        """Builds the same module for a checkpoint's weights, without loading pretrained ones if it can.

        Args:
            shape: The shape of one sample.
            blueprint: The saved module's attribute `blueprint`, from which a library's network is built with no
                download.
        """
        twin = copy.copy(self)
        twin._is_for_checkpoint, twin._blueprint = True, blueprint
        return twin.build(shape)  # A subclass adds its own layers there.


class ResNet18(Backbone):
    """ResNet-18 without its last linear layer.

    Args:
        stem: The first layer. `3x3` is the convolution that is usual on CIFAR, and `3x3-stride2` is the same with a
            stride of 2. `7x7` is ImageNet's, which is followed by max pooling.
        width: The number of channels in the first block. The network gives 8 times as many features.

    Example:
        ```python
        import torch

        from cl_replay.models import ResNet18

        network = ResNet18(width=20).build([3, 32, 32])
        print(network(torch.zeros(4, 3, 32, 32)).shape)  # torch.Size([4, 160])
        ```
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
    """A shortcut without parameters. It takes every second pixel, and doubles the channels with zeros."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


class ResNet7(Backbone):
    """A shallow residual network for small images. It shrinks them early, which makes it cheap to train.

    A stem that halves the image's sides is followed by two stages and a 1x1 convolution. Each stage has a
    convolution with max pooling, and then a residual convolution.

    Args:
        widths: The number of channels in the stem and in each of the two stages.
        features: The number of channels in the last convolution, which is the number of features.
        stem: The first layer, which by default is a 4x4 convolution with a stride of 2. `3x3-pool` is a 3x3
            convolution with max pooling, which sees finer detail.
    """

    def __init__(
        self,
        widths: Annotated[tuple[int, int, int], Range(above=0, at_most=4096)] = (32, 64, 256),
        features: Annotated[int, Range(above=0, at_most=16_384)] = 1024,
        stem: Literal["3x3-pool"] | None = None,
    ) -> None:
        self.widths, self.features, self.stem = widths, features, stem

    def build(self, shape: Sequence[int]) -> nn.Module:
        channels, width = _channels(shape), self.widths[0]
        require(min(shape[1:]) >= 8, f"ResNet7 needs images of 8 x 8 or more, not of shape {tuple(shape)}: use MLP")
        layers = _pooling_block(channels, width) if self.stem else [*_block(channels, width, 4, 2)]
        for narrow, wide in pairwise(self.widths):
            layers += [*_pooling_block(narrow, wide), _Residual(*_block(wide, wide))]
        layers += _block(self.widths[-1], self.features, 1)
        return nn.Sequential(*layers, _MeanOfPixels()).to(memory_format=torch.channels_last)


_block = partial(Conv2dNormActivation, activation_layer=nn.SiLU, inplace=False)


def _pooling_block(narrow: int, wide: int) -> list[nn.Module]:
    convolution, *activation = _block(narrow, wide)
    return [convolution, nn.MaxPool2d(2), *activation]


class _MeanOfPixels(nn.Module):
    """Global average pooling whose gradient has its channels last. Torch's own slows the layers before it down."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).mean((1, 2))


def _channels(shape: Sequence[int]) -> int:
    require(len(shape) == 3, f"a ResNet needs images, not samples of shape {tuple(shape)}: use MLP")
    return shape[0]


def _pooled(layers: list[nn.Module]) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class MLP(Backbone):
    """A multilayer perceptron: fully connected layers with ReLU, on the flattened sample.

    Args:
        hidden: The width of each layer. The last is the number of features.
        dropout: The probability of dropping a hidden unit in training.
        frequencies: If set, the first layer also gets the sine and cosine of each input at this many learned
            frequencies. That helps with numbers in a table whose effect is far from linear, such as the hour of the
            day.

    Example:
        ```python
        import torch

        from cl_replay.models import MLP

        network = MLP(hidden=[256, 128], dropout=0.1).build([1, 28, 28])
        print(network(torch.zeros(4, 1, 28, 28)).shape)  # torch.Size([4, 128])
        ```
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
    """Periodic embeddings, after "On Embeddings for Numerical Features in Tabular Deep Learning".

    The values made from one input are adjacent, and they are all 0 when that input is 0. A table can therefore gain
    inputs without changing the output for earlier rows.
    """

    def __init__(self, inputs: int, count: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(1.5 * torch.randn(inputs, count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(1)[:, :, None]
        angles = x * self.frequencies
        return torch.cat([x, angles.sin(), angles.cos() - 1], 2).flatten(1)


class Imported(Backbone):
    """A backbone that any class or function builds, such as `torchvision.models.resnet18`.

    Args:
        path: The import path of the class or function, which must return an `nn.Module`.
        args: The keyword arguments to call it with, such as `{weights: DEFAULT}`.
        weights: The path of a file with a state dict to load into the module.
        drop: The name of a layer to replace by the identity once the weights are loaded, such as the classifier
            `fc`.

    Example:
        ```python
        from cl_replay.models import Imported

        backbone = Imported("torchvision.models.resnet18", drop="fc")
        ```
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
