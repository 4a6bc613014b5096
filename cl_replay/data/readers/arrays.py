"""Samples and labels from arrays, in the forms that people save them, with nothing lost on the way."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data.layout import TOKENS, Layout
from cl_replay.data.readers.axes import axes_like, channels_first, find_axes
from cl_replay.data.storage import chunks, collect
from cl_replay.errors import UsageError, require

SEVERAL_LABELS = "For several labels a sample, use ReplayLoop with your own loss"
FEWEST_STEPS = 1000
"""A channel stays in float64 if float32 would have fewer steps than this between its least and greatest value."""


def as_samples(
    named: dict[str, np.ndarray], axes: str | None, like: Layout | None = None
) -> tuple[list[Tensor], str]:
    """Each array with its channels first, all in one dtype, and the axes that they were read by.

    Images that are exactly bytes, or bytes over 255, become uint8, so that how they were saved makes no difference.
    `like` is the layout of a trained model, whose shape and dtype to aim for.
    """
    dtype = like and like.dtype
    for where, x in named.items():
        require(x.dtype.kind in "buif", f"{where} must hold numbers, not {x.dtype}")
        require(x.ndim and x.size, f"{where} holds no samples: its shape is {x.shape}")
        require(
            x.dtype.kind != "f" or all(np.isfinite(p).all() for p in chunks(x)), f"{where} holds NaN or infinity"
        )
    factors = [_byte_factor(x) if x.ndim > 2 else None for x in named.values()]
    if all(factors) and len(set(factors)) > 1 and all(x.max() <= 1 and _is_whole(x) for x in named.values()):
        factors = [1] * len(factors)  # The same zeros and ones, saved in two dtypes.
    if like and not axes:
        axes = axes_like(next(iter(named.values())), like.raw_shape, like.axes)
    axes = axes or find_axes(*next(iter(named.items())), is_bytes=bool(factors[0]))
    arrays = [channels_first(where, x, axes) for where, x in named.items()]
    shapes = [x.shape[1:] for x in arrays]
    require(len(set(shapes)) == 1, f"{' and '.join(named)} hold samples of the shapes {shapes}")
    if axes == TOKENS:
        for where, x in zip(named, arrays, strict=True):
            require(_is_whole(x) and x.min() >= 0, f"{where}: tokens must be whole numbers of 0 or more")
        return [_converted(x, np.int64) for x in arrays], axes
    if "H" in axes and all(factors) and dtype in (None, str(torch.uint8)):
        return [_converted(x, np.uint8, factor) for x, factor in zip(arrays, factors, strict=True)], axes
    wide = dtype == str(torch.float64) if dtype else any(map(_needs_float64, arrays))
    return [_converted(x, np.float64 if wide else np.float32) for x in arrays], axes


def as_array(where: str, x: Any) -> np.ndarray:
    """Converts one sample's input."""
    if isinstance(x, Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    with suppress(ValueError):  # Its rows may differ in length.
        array = np.asarray(x)
        if array.dtype.kind in "buif" and array.ndim:
            return array
    raise UsageError(f"an input of {where} must be one picture or array of numbers, not this {type(x).__name__}")


def as_labels(where: str, y: np.ndarray, count: int) -> np.ndarray:
    require(
        y.shape in ((count,), (count, 1)),
        f"{where} needs {count} labels, one a sample, not shape {y.shape}. Of one-hot rows, save the argmax. "
        + SEVERAL_LABELS,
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


def _converted(x: np.ndarray, dtype: type, factor: int | None = None) -> Tensor:
    parts = chunks(x)
    if factor and x.dtype != np.uint8:
        parts = (np.rint(part * float(factor)) for part in parts)
    return collect((torch.from_numpy(np.array(part, dtype)) for part in parts), len(x))


def _needs_float64(x: np.ndarray) -> bool:
    """As a column of Unix times does."""
    if np.can_cast(x.dtype, np.float32):
        return False
    others = (0, *range(2, x.ndim))
    low, high = x.min(others).astype(np.float64), x.max(others).astype(np.float64)
    size, limits = np.maximum(np.abs(low), np.abs(high)), np.finfo(np.float32)
    step = np.maximum(size * limits.eps / 2, limits.tiny)
    return bool((size > limits.max).any() or ((high > low) & (high - low < FEWEST_STEPS * step)).any())


def _byte_factor(x: np.ndarray) -> int | None:
    """What turns the values into whole numbers from 0 to 255, if anything does."""
    if x.dtype == np.uint8:
        return 1
    tolerance = 0.07 if x.dtype == np.float16 else 1e-4

    def fits(part: np.ndarray, factor: int) -> bool:
        values = part.astype(np.float64) * factor
        return values.min() >= 0 and values.max() <= 255 and np.abs(values - np.rint(values)).max() <= tolerance

    if x.dtype.kind == "f" and float(x.max()) - float(x.min()) < 0.5 / 255 and x.max() != x.min():
        return None  # Rounding would leave one value.
    factors = (255, 1) if x.dtype.kind in "fb" else (1,)
    return next((factor for factor in factors if all(fits(part, factor) for part in chunks(x))), None)
