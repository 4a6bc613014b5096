"""Measures a training set's scale, to standardise samples and to notice those that are on another scale."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.data import storage
from cl_replay.errors import require

MOST_VALUES = 2**22
ENOUGH_SAMPLES = 20
MOST_DECODED = 2000


@dataclass
class Scale:
    """Each channel's mean and deviation, and the least and the greatest value, which are NaN if unknown."""

    mean: list[float]
    std: list[float]
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, parts: list[Tensor], is_encoded: bool = False) -> "Scale":
        """Measures the samples of all `parts` together. A constant channel gets a deviation of at least 1.

        If there are many lazy images, only an evenly spread sample of them is decoded.
        """
        if is_encoded:  # A table's encoding has scaled them already.
            return cls([0.0], [1.0], float(min(map(torch.min, parts))), float(max(map(torch.max, parts))))
        if storage.is_lazy(parts[0]):
            stride = math.ceil(sum(map(len, parts)) / MOST_DECODED)
            parts = [storage.select(part, torch.arange(0, len(part), stride)) for part in parts]
        counts, moments = [], []
        for chunk in itertools.chain(*map(storage.chunks, parts)):
            values = _by_channel(chunk)
            mean = values.mean(1)
            counts.append(len(chunk))
            moments.append([mean, (values - mean[:, None]).square().mean(1), values.min(), values.max()])
        means, variances, lows, highs = map(torch.stack, zip(*moments, strict=True))
        shares = torch.tensor(counts).double() / sum(counts)
        mean, low, high = shares @ means, float(lows.min()), float(highs.max())
        # The variance within the chunks, plus that between them.
        std = (shares @ (variances + (means - mean).square())).sqrt()
        require(std.isfinite().all(), f"values from {low:g} to {high:g} are too large to standardise")
        # A float32 channel that varies by its rounding alone counts as constant.
        least = (1e-14 if parts[0].dtype == torch.float64 else 1e-6) * mean.abs()
        return cls(mean.tolist(), torch.where(std > least, std, std.clamp_min(1)).tolist(), low, high)

    def check(self, what: str, parts: list[Tensor]) -> list[str]:
        """Refuses samples whose scale is ten times larger or smaller. Returns a warning for a lesser difference."""
        stride = max(1, sum(part.shape.numel() for part in parts) // MOST_VALUES)
        x = _by_channel(torch.cat([part[::stride] for part in parts])).T
        z = (x - x.new_tensor(self.mean)) / x.new_tensor(self.std)
        # Channels that are mostly blank say little, hence an upper quantile and the widest channel.
        larger = z.square().mean(0).sqrt().quantile(0.75)
        has_spread = len(z) >= ENOUGH_SAMPLES and self.low != self.high
        smaller = 1 / z.std(0).max() if has_spread else 1
        furthest, channel = z.abs().median(0).values.max(0)
        message = (
            f"{what} runs from {x.min():.6g} to {x.max():.6g}, and the training set from {self.low:.6g} to "
            f"{self.high:.6g}; channel or column {channel} lies furthest out"
        )
        # A few samples may well be plain or unusual.
        enough = sum(map(len, parts)) >= ENOUGH_SAMPLES
        require(larger < 10 and (smaller <= 10 or not enough), f"{message}: put both on one scale")
        if larger > (1.8 if enough else 4) or smaller > (1.8 if enough else 10) or furthest > 10:
            return [f"{message[0].upper()}{message[1:]}. Unless both are on one scale, the results are wrong."]
        return []


def _by_channel(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1).double()


@dataclass(frozen=True)
class Standardization:
    """Applies these settings of `TaskStream`, which have the same names there."""

    standardize: str | None = None
    mean: Any = None
    std: Any = None

    def __post_init__(self) -> None:
        require((self.mean is None) == (self.std is None), "give data.mean and data.std together")
        if self.mean is not None:
            require(self.standardize is None, "give data.standardize, or data.mean and data.std, not both")
            is_valid = np.isfinite(np.append(self.mean, self.std)).all() and np.min(self.std) > 0
            require(is_valid, f"data.mean must be finite and data.std above 0, not {self.mean} and {self.std}")

    def fit(self, layout: Any, first_task: Tensor) -> None:
        """Sets the layout's `mean` and `std`, in the units of the raw samples."""
        unit, channels = 255.0 if first_task.dtype == torch.uint8 else 1.0, first_task.shape[1]
        is_default = self == Standardization()
        is_tokens = layout.axes == "NT"
        if is_tokens:
            require(is_default, "tokens are not standardised: unset data.standardize, mean and std")
        elif layout.encoding:
            is_fitted = self.mean is None and self.standardize != "none"
            require(is_fitted, "a table's encoding scales its numbers: unset data.mean, std and standardize")
        elif self.standardize == "none":
            layout.std = [unit]
        elif self.mean is not None:
            means, stds = np.atleast_1d(self.mean), np.atleast_1d(self.std)
            require(
                {len(means), len(stds)} <= {1, channels}, f"data.mean and std need one number each, or {channels}"
            )
            require(
                unit == 1 or (np.abs(means).max() <= 1 and stds.max() <= 1),
                "data.mean and data.std count bytes from 0 to 1, as torchvision does: divide them by 255",
            )
            layout.mean, layout.std = (unit * means).tolist(), (unit * stds).tolist()
        elif not (is_default and layout.from_benchmark):  # A benchmark's transforms have normalised it.
            scale = layout.training_scale() if self.standardize == "all" else Scale.of([first_task])
            layout.mean, layout.std = scale.mean, scale.std
        # A feature that hardly varies in the first task may be thousands of deviations out in a later one.
        layout.compresses = is_default and first_task.ndim == 2 and not (is_tokens or layout.from_benchmark)
