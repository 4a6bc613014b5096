"""torchvision's ResNet-18 for 32 x 32 images, in a form that a CPU trains faster.

On such images the last two groups of blocks put out maps of 2 x 2 and 1 x 1 pixels. A CPU's convolution is slow at
that size, and most of a kernel only ever meets padding. Matrix products give the same outputs and gradients.
"""

from itertools import product

import torch
from torch import nn
from torchvision.models import ResNet, resnet18


class SmallMapConv(nn.Module):
    """A convolution on square maps of `side` pixels, as a matrix product for each pair of connected pixels.

    It keeps only the positions of the kernel that meet a pixel. `positions` lists them as (row, column).
    """

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        size, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        self.side = side
        self.output_side = (side + 2 * padding - size) // stride + 1
        self.positions: list[tuple[int, int]] = []
        # For each output pixel: the input pixels that it reads, each with its index in `positions`.
        self.reads: list[list[tuple[int, int]]] = []
        for output_row, output_column in product(range(self.output_side), repeat=2):
            self.reads.append([])
            for pixel, (row, column) in enumerate(product(range(side), repeat=2)):
                position = (row - stride * output_row + padding, column - stride * output_column + padding)
                if all(0 <= each < size for each in position):
                    if position not in self.positions:
                        self.positions.append(position)
                    self.reads[-1].append((pixel, self.positions.index(position)))
        self.weight = nn.Parameter(self.kept(conv.weight.detach()))

    def kept(self, kernel: torch.Tensor) -> torch.Tensor:
        """A convolution's kernel as one matrix for each of `positions`."""
        return torch.stack([kernel[:, :, row, column] for row, column in self.positions])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[2:] != (self.side, self.side):
            raise ValueError("This ResNet-18 takes only images of 32 x 32 pixels")
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2).unbind(1)
        weights = self.weight.to(x.dtype).unbind()
        outputs = []
        for (pixel, position), *others in self.reads:
            total = pixels[pixel] @ weights[position].T
            for pixel, position in others:
                total = torch.addmm(total, pixels[pixel], weights[position].T)
            outputs.append(total)
        return torch.stack(outputs, 1).unflatten(1, (self.output_side, self.output_side)).permute(0, 3, 1, 2)


def convert(network: ResNet) -> ResNet:
    """Changes the network in place."""
    for (first, second), side in ((network.layer3, 2), (network.layer4, 1)):
        first.conv1 = SmallMapConv(first.conv1, 2 * side)
        first.downsample[0] = SmallMapConv(first.downsample[0], 2 * side)
        first.conv2 = SmallMapConv(first.conv2, side)
        second.conv1 = SmallMapConv(second.conv1, side)
        second.conv2 = SmallMapConv(second.conv2, side)
    # ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the pixels.
    network.relu, network.maxpool = network.maxpool, network.relu
    return network.to(memory_format=torch.channels_last)


def backbone() -> nn.Module:
    """A newly initialised network without its last layer, so with 512 features."""
    network = resnet18()
    network.fc = nn.Identity()
    return convert(network)
