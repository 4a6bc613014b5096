"""An array's axes: N samples, C channels, H and W pixels, L steps of a series, F features, T tokens."""

import numpy as np

from cl_replay.data.layout import TOKENS, Layout
from cl_replay.errors import require, require_choice

FEATURES = "NF"
AXES = (FEATURES, TOKENS, "NHW", "NCHW", "NHWC", "NCL", "NLC")
MOST_CHANNELS = 4
UNLIKE_SCALES = 20
"""An array is not taken for images if a row's deviation is this many times smaller than that of all values."""


def find_axes(where: str, x: np.ndarray, is_bytes: bool) -> str:
    """Infers an array's axes when `data.axes` is not set. Refuses an array that can be read in two ways."""
    require(2 <= x.ndim <= 4, f"{where} must hold images, series or feature vectors, not shape {x.shape}")
    if x.ndim == 2:
        return FEATURES
    first, last = x.shape[1] <= MOST_CHANNELS, x.shape[-1] <= MOST_CHANNELS
    if x.ndim == 4:
        require(
            first != last,
            f"{where}: cannot tell which axis of {x.shape} holds the channels: set data.axes to NCHW or NHWC, "
            "and save the samples along the first axis",
        )
        return "NCHW" if first else "NHWC"
    if is_bytes or _has_one_scale(x):
        return "NHW"
    require(
        first != last,
        f"{where}: the rows or columns of {x.shape} differ widely in scale, unlike an image's: "
        "set data.axes to NCL or NLC for channels of a series, or to NHW for grey images",
    )
    return "NCL" if first else "NLC"


def channels_first(where: str, x: np.ndarray, axes: str) -> np.ndarray:
    require_choice("data.axes", axes, AXES)
    require(x.ndim == len(axes), f"{where} has shape {x.shape}, which does not fit the axes {axes}")
    if axes == "NHW":
        return x[:, None]
    return np.moveaxis(x, -1, 1) if axes.endswith("C") else x


def _has_one_scale(x: np.ndarray) -> bool:
    """Returns whether a single mean and deviation would suit all rows and columns of a sample."""
    some = x[:: max(1, x.size >> 22)].astype(np.float64)
    # The margins of a square image may be nearly blank, so there the typical row decides.
    is_square = x.shape[1] == x.shape[2] > MOST_CHANNELS
    for others in ((0, 2), (0, 1)):
        deviations = some.std(others)
        varying = deviations[deviations > 1e-12 * np.abs(some.mean(others))]
        if len(varying) and some.std() > UNLIKE_SCALES * (np.median(varying) if is_square else varying.min()):
            return False
    return True


def axes_like(x: np.ndarray, like: Layout | None) -> str | None:
    """Returns the axes by which `x` has the shape that a trained model takes. The model's own are tried first."""
    if like:
        for axes in (like.axes or FEATURES, *AXES):
            if len(axes) == x.ndim and list(channels_first("", x, axes).shape[1:]) == like.raw_shape:
                return axes
    return None
