"""The mean and deviation by which the network standardises its samples."""

import numpy as np
import torch
from torch import Tensor

from cl_replay.data.scales import Scale
from cl_replay.errors import require, require_choice

Given = float | list[float] | None


def check_standardization(kind: str | None, mean: Given, std: Given) -> None:
    if kind is not None:
        require_choice("data.standardize", kind, ["all", "first_task", "none"])
    require((mean is None) == (std is None), "give data.mean and data.std together")
    if mean is not None and std is not None:
        require(kind is None, "give data.standardize, or data.mean and data.std, not both")
        valid = np.isfinite(mean).all() and np.isfinite(std).all() and (np.array(std) > 0).all()
        require(valid, f"data.mean must be finite and data.std above 0, not {mean} and {std}")


def standardization(
    kind: str | None, mean: Given, std: Given, whole: Scale, first_task: Tensor
) -> tuple[list[float], list[float]]:
    """In the samples' own units."""
    unit, channels = 255.0 if first_task.dtype == torch.uint8 else 1.0, first_task.shape[1]
    if kind == "none":
        return [0.0], [unit]
    if mean is None or std is None:
        scale = Scale.of([first_task]) if kind == "first_task" else whole
        return scale.mean, scale.std
    means, stds = np.atleast_1d(mean), np.atleast_1d(std)
    require({len(means), len(stds)} <= {1, channels}, f"data.mean and data.std need one number each, or {channels}")
    require(
        unit == 1 or (np.abs(means).max() <= 1 and stds.max() <= 1),
        "data.mean and data.std count bytes from 0 to 1, as torchvision does: divide them by 255",
    )
    return (unit * means).tolist(), (unit * stds).tolist()
