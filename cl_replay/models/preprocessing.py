"""A library's image preprocessing, measured on test images and then done for whole batches on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate

from cl_replay.errors import UsageError, require

Transform = Callable[[Image.Image], Tensor]
"""A library's own way from an RGB image to its network's input."""
FILTERS = ("BICUBIC", "BILINEAR", "NEAREST", "LANCZOS", "BOX", "HAMMING")
TOLERANCE = 2 / 255
"""The libraries round to bytes after scaling each axis, and `Preprocess` does not."""
UNKNOWN = "its preprocessing is more than scaling, centring and a linear change of colours"


class Axis(NamedTuple):
    """An axis is scaled to `scaled` pixels, and `size` are kept from `start` on. A negative `start` pads."""

    resample: str
    scaled: int
    start: int
    size: int

    def apply(self, lines: np.ndarray) -> np.ndarray:
        """To each row of `lines`."""
        image = Image.fromarray(lines.astype(np.float32))
        image = image.resize((self.scaled, len(lines)), Image.Resampling[self.resample])
        return np.asarray(image.crop((self.start, 0, self.start + self.size, len(lines))))


class Preprocess(nn.Module):
    """From pixels between 0 and 1. It scales by two matrix products, which every export format computes alike.

    Args:
        colours: How much of red, green and blue goes into each channel of the network's input.
        black: That input for a black pixel.
        padding: That input outside the image.
    """

    down: Tensor
    across: Tensor
    colours: Tensor
    offset: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        rows: Sequence[Any],
        columns: Sequence[Any],
        colours: Sequence[Sequence[float]],
        black: Sequence[float],
        padding: Sequence[float],
    ) -> None:
        super().__init__()
        channels, height, width = shape
        down, across = Axis(*rows).apply(np.eye(height)).T, Axis(*columns).apply(np.eye(width))
        self.scales = not (np.array_equal(down, np.eye(height)) and np.array_equal(across, np.eye(width)))
        mixture = np.sum(colours, 1, keepdims=True) if channels == 1 else np.array(colours)
        offset = np.reshape(black, (-1, 1, 1))
        if not (inside := np.outer(down.any(1), across.any(0))).all():
            offset = np.where(inside, offset, np.reshape(padding, (-1, 1, 1)))
        buffers = {"down": down, "across": across, "colours": mixture[:, :, None, None], "offset": offset}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.get_default_dtype()).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        if self.scales:
            # A bicubic filter overshoots at edges, and an image of bytes cannot.
            x = (self.down @ (x @ self.across).clamp(0, 1)).clamp(0, 1)
        return conv2d(x, self.colours) + self.offset


def measure(transform: Transform, height: int, width: int) -> dict[str, Any]:
    """The arguments with which `Preprocess` does what `transform` does to images of this size.

    Each family has settings of its own for this, and its own way to round sizes, so none of them is read.
    """

    def run(pixels: Any) -> np.ndarray:
        image = Image.fromarray(np.broadcast_to(pixels, (height, width, 3)).astype(np.uint8))
        return transform(image).double().numpy()

    black = run(0)
    require(black.ndim == 3, UNKNOWN)
    row, column = black.shape[1] // 2, black.shape[2] // 2
    colours = np.stack([(run(255 * primary) - black)[:, row, column] for primary in np.eye(3)], 1)
    white = colours.sum(1)[:, None, None]
    # Far enough from black and white that no filter overshoots them.
    noise = np.random.default_rng(0).integers(56, 200, (height, width, 3))
    by_row, by_column = noise[:, :1, :1], noise[:1, :, :1]
    zoom = 2 * max(black.shape[1:]) / min(height, width)
    found = {
        "rows": _find_axis(by_row.ravel() / 255, ((run(by_row) - black) / white)[0, :, column], zoom),
        "columns": _find_axis(by_column.ravel() / 255, ((run(by_column) - black) / white)[0, row], zoom),
        "colours": colours.tolist(),
        "black": black[:, row, column].tolist(),
        "padding": black[:, 0, 0].tolist(),
    }
    pixels = torch.tensor(noise / 255, dtype=torch.get_default_dtype()).permute(2, 0, 1)
    ours = Preprocess([3, height, width], **found)(pixels[None])[0].numpy()
    require(np.abs((ours - run(noise)) / white).max() <= TOLERANCE, UNKNOWN)
    return found


def _find_axis(given: np.ndarray, result: np.ndarray, most_zoom: float) -> Axis:
    """The scaling and centring that turns the line of pixels `given` into `result`."""
    size, lengths = len(result), [len(given), *range(1, round(most_zoom * len(given)) + 1)]
    for resample in FILTERS:
        # An odd margin can be split in two ways.
        axes = [Axis(resample, n, start, size) for n in lengths for start in {(n - size) // 2, (n - size + 1) // 2}]
        best = min(axes, key=lambda axis: np.square(axis.apply(given[None]) - result).sum())
        if np.abs(best.apply(given[None]) - result).max() <= TOLERANCE / 2:
            return best
    raise UsageError(UNKNOWN)


class Prepare(nn.Module):
    """The preprocessing of a blueprint of version 1: bicubic to a square, whatever the network was trained with."""

    down: Tensor
    across: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        _, height, width = shape
        self.scales = (height, width) != (size, size)
        self.register_buffer("down", _bicubic(height, min(height, width), size))
        self.register_buffer("across", _bicubic(width, min(height, width), size).T.contiguous())
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.scales:
            x = self.down @ x @ self.across
        return (x - self.mean) / self.std  # A grey image becomes three channels here.


def _bicubic(length: int, shorter: int, size: int) -> Tensor:
    """Scales so that the shorter side becomes `size`, and keeps the middle `size` pixels."""
    scaled = round(length * size / shorter)
    matrix = interpolate(torch.eye(length)[None, None], (scaled, length), mode="bicubic", antialias=True)[0, 0]
    return matrix[(scaled - size) // 2 :][:size].clone()
