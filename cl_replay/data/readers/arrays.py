"""Converts arrays of samples and labels, in the forms that people save them, without losing information."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from more_itertools import all_equal, first
from torch import Tensor

from cl_replay.data.layout import TOKENS, Layout
from cl_replay.data.readers.axes import axes_like, channels_first, find_axes
from cl_replay.data.storage import chunks, collect
from cl_replay.data.summary import Summary
from cl_replay.errors import UsageError, require

SEVERAL_LABELS = "For samples with several labels, use ReplayLoop with your own loss"
FEWEST_STEPS = 1000
"""A channel stays in float64 if float32 would have fewer steps than this between its least and greatest value."""


def as_samples(named: dict[str, np.ndarray], like: Layout | None, summary: Summary) -> Tensor:
    """Joins the arrays into one tensor of samples, with the channels first.

    Images whose values are exactly bytes, or bytes divided by 255, become uint8. The way they were saved then makes
    no difference.

    Args:
        named: The arrays, by the names to use in messages.
        like: The layout of a trained model, whose shape and dtype the samples should get.
        summary: Its `axes` say how to read the arrays. If it has none, they are inferred and recorded there.
    """
    for where, x in named.items():
        is_numeric = x.dtype.kind in "buif" and x.ndim and x.size
        require(is_numeric, f"{where} must hold samples of numbers, not {x.dtype} of shape {x.shape}")
        require(
            x.dtype.kind != "f" or all(np.isfinite(p).all() for p in chunks(x)), f"{where} holds NaN or infinity"
        )
    factors = list(map(_byte_factor, named.values()))
    where, x = first(named.items())
    summary.axes = axes = summary.axes or axes_like(x, like) or find_axes(where, x, is_bytes=factors[0] > 0)
    arrays = [channels_first(where, x, axes) for where, x in named.items()]
    shapes = [x.shape[1:] for x in arrays]
    require(all_equal(shapes), f"{' and '.join(named)} hold samples of the shapes {shapes}")
    parts: Iterable[np.ndarray] = chain(*map(chunks, arrays))
    if axes == TOKENS:
        require(all(_is_whole(x) and x.min() >= 0 for x in arrays), f"{where}: tokens are whole numbers from 0")
        dtype = "int64"
    elif "H" in axes and all(factors) and (not like or like.dtype == "torch.uint8"):
        parts, dtype = chain(*map(_whole_numbers, arrays, factors)), "uint8"
    else:
        is_wide = like.dtype == "torch.float64" if like else any(map(_needs_float64, arrays))
        dtype = "float64" if is_wide else "float32"
    return collect((torch.from_numpy(np.array(part, dtype)) for part in parts), sum(map(len, arrays)))


def as_array(where: str, x: Any) -> np.ndarray:
    """Converts one sample's input to an array of numbers."""
    if isinstance(x, Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    with suppress(ValueError):  # Its rows may differ in length.
        array = np.asarray(x)
        if array.dtype.kind in "buif" and array.ndim:
            return array
    raise UsageError(f"an input of {where} must be one picture or array of numbers, not this {type(x).__name__}")


def as_labels(where: str, y: np.ndarray, count: int) -> np.ndarray:
    """Converts the labels of `count` samples to a flat array of whole numbers or of strings."""
    require(
        y.shape in ((count,), (count, 1)),
        f"{where} needs {count} labels, one for each sample, not shape {y.shape}. "
        "If they are one-hot, save their argmax. " + SEVERAL_LABELS,
    )
    y = y.reshape(count)
    if y.dtype.kind in "SU":
        distinct, inverse = np.unique(y, return_inverse=True)
        names = as_names(distinct)
        # "10" comes after "9", as 10 does.
        numbers = all(name.isdecimal() and len(name) < 18 and name == str(int(name)) for name in names)
        return np.array(names).astype(np.int64 if numbers else str)[inverse]
    require(_is_whole(y), f"{where} must hold whole numbers or strings")
    return y.astype(np.int64)


def as_names(names: Iterable[Any]) -> list[str]:
    # Bytes that are not UTF-8 are spelt out, so that two names never become one.
    texts = (x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x) for x in names)
    return [unicodedata.normalize("NFC", text) for text in texts]


def _is_whole(values: np.ndarray) -> bool:
    if values.dtype.kind == "f":
        return bool((np.abs(values) < 2.0**63).all() and (values % 1 == 0).all())
    return values.dtype.kind in "biu"


def _whole_numbers(x: np.ndarray, factor: int) -> Iterator[np.ndarray]:
    return chunks(x) if x.dtype == np.uint8 else (np.rint(part * float(factor)) for part in chunks(x))


def _needs_float64(x: np.ndarray) -> bool:
    """Returns whether float32 would lose a channel's detail, as it does for a column of Unix times."""
    if np.can_cast(x.dtype, np.float32):
        return False
    others = (0, *range(2, x.ndim))
    low, high = x.min(others).astype(np.float64), x.max(others).astype(np.float64)
    size, limits = np.maximum(-low, high), np.finfo(np.float32)
    step = np.maximum(size * limits.eps / 2, limits.tiny)
    return bool((size > limits.max).any() or ((high > low) & (high - low < FEWEST_STEPS * step)).any())


def _byte_factor(x: np.ndarray) -> int:
    """Returns the factor that turns these images into whole numbers from 0 to 255, or 0 if there is none."""
    if x.ndim < 3:
        return 0
    if x.dtype == np.uint8:
        return 1
    low, high = float(x.min()), float(x.max())
    # Rounding would leave one value of a range that is narrower than this.
    if low < 0 or 0 < high - low < 0.5 / 255:
        return 0
    factor = 255 if x.dtype.kind in "fb" and high <= 1 else 1
    values = (part.astype(np.float64) * factor for part in chunks(x))
    tolerance = 0.07 if x.dtype == np.float16 else 1e-4
    return factor if high <= 255 and all(np.abs(v - np.rint(v)).max() <= tolerance for v in values) else 0
