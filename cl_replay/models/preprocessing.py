"""Reproduces a library's image preprocessing for whole batches on the device, by measuring it on test images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import conv2d

from cl_replay.errors import UsageError, require
from cl_replay.models.libraries.base import Transform

Axis = tuple[str, int, int, int]
"""The arguments of `_resample` for the rows or the columns."""
FILTERS = ("BICUBIC", "BILINEAR", "NEAREST", "LANCZOS", "BOX", "HAMMING")
TOLERANCE = 2
"""The error that is allowed, in levels of 255. The libraries round to bytes after each axis, and we do not."""
UNKNOWN = "its preprocessing is more than scaling, centring and a linear change of colours: write a Backbone"


class Preprocess(nn.Module):
    """Scales, crops and normalises a batch of images whose pixels run from 0 to 1.

    It scales by two matrix products, because every export format computes those alike.

    Args:
        shape: The shape of one image.
        rows: How to scale and crop the rows.
        columns: How to scale and crop the columns.
        colours: How much of red, green and blue goes into each channel of the network's input.
        black: The network's input for a black pixel.
        padding: The network's input outside the image.
    """

    down: Tensor
    across: Tensor
    colours: Tensor
    offset: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        rows: Axis,
        columns: Axis,
        colours: list[list[float]],
        black: list[float],
        padding: list[float],
    ) -> None:
        super().__init__()
        channels, height, width = shape
        down, across = _resample(np.eye(height), *rows).T, _resample(np.eye(width), *columns)
        mixture = np.sum(colours, 1, keepdims=True) if channels == 1 else np.array(colours)
        inside = np.outer(down.any(1), across.any(0))[..., None]
        offset = np.where(inside, black, padding) if not inside.all() else np.array([[black]])
        buffers = {"down": down, "across": across, "colours": mixture[..., None, None]}
        for name, values in (buffers | {"offset": offset.transpose(2, 0, 1)}).items():
            self.register_buffer(name, torch.tensor(values.tolist()))

    def forward(self, x: Tensor) -> Tensor:
        # A bicubic filter overshoots at edges, and an image of bytes cannot.
        scaled = (self.down @ (x @ self.across).clamp(0, 1)).clamp(0, 1)
        return conv2d(scaled, self.colours) + self.offset


def measure(transform: Transform, height: int, width: int) -> dict[str, Any]:
    """Returns the arguments with which `Preprocess` does what `transform` does to images of this size.

    It runs the transform and does not read its settings, because each family of models has its own settings and
    rounds sizes in its own way.
    """

    def run(pixels: Any) -> np.ndarray:
        image = Image.fromarray(np.full((height, width, 3), pixels, np.uint8))
        return transform(image).double().numpy()

    black = run(0)
    require(black.ndim == 3, UNKNOWN)
    row, column = black.shape[1] // 2, black.shape[2] // 2
    colours = np.stack([(run(255 * primary) - black)[:, row, column] for primary in np.eye(3)], 1)
    level = colours.sum(1)[:, None, None] / 255
    # Far enough from black and white that no filter overshoots them.
    noise = np.random.default_rng(0).integers(56, 200, (height, width, 3))
    by_row, by_column = noise[:, :1, :1], noise[:1, :, :1]
    zoom = 2 * max(black.shape[1:]) / min(height, width)
    found = {
        "rows": _find_axis(by_row, ((run(by_row) - black) / level)[0, :, column], zoom),
        "columns": _find_axis(by_column, ((run(by_column) - black) / level)[0, row], zoom),
        "colours": colours.tolist(),
        "black": black[:, row, column].tolist(),
        "padding": black[:, 0, 0].tolist(),
    }
    ours = Preprocess([3, height, width], **found)(torch.tensor(noise).permute(2, 0, 1) / 255)
    require(abs((ours.numpy() - run(noise)) / level).max() <= TOLERANCE, UNKNOWN)
    return found


def _find_axis(line: np.ndarray, result: np.ndarray, most_zoom: float) -> Axis:
    """Searches for the scaling and the centre crop that turn a line of pixels into `result`."""
    size, lengths = len(result), [line.size, *range(1, round(most_zoom * line.size) + 1)]

    def error(axis: Axis) -> float:
        return abs(_resample(line.reshape(1, -1), *axis) - result).max()

    for kind in FILTERS:
        # An odd margin can be split in two ways.
        best = min(((kind, n, (n - size + odd) // 2, size) for n in lengths for odd in (0, 1)), key=error)
        if error(best) <= TOLERANCE / 2:
            return best
    raise UsageError(UNKNOWN)


def _resample(lines: np.ndarray, kind: str, length: int, start: int, size: int) -> np.ndarray:
    """Scales each line to `length` pixels, and keeps `size` of them from `start` on. A negative `start` pads."""
    image = Image.fromarray(lines.astype(np.float32)).resize((length, len(lines)), Image.Resampling[kind])
    return np.asarray(image.crop((start, 0, start + size, len(lines))))
