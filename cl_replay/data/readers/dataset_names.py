"""Finds the class names of a PyTorch `Dataset`, where torchvision and Hugging Face keep them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from more_itertools import map_reduce
from torch.utils.data import ConcatDataset, Dataset, Subset

from cl_replay.errors import require


def class_names(dataset: Any, field: int | str, labels: dict[int, int], is_wrapped: bool = False) -> dict[int, str]:
    """Returns the name of each label, or nothing if a transform, a subclass or a wrapper may have changed labels.

    Args:
        dataset: The data set, which may be a subset, a concatenation or a wrapper of others.
        field: The part of a sample that is its label.
        labels: The label that was read for each row.
        is_wrapped: Whether the rows were read through a user's wrapper.
    """
    if isinstance(dataset, Subset):
        inner = {int(dataset.indices[row]): label for row, label in labels.items()}
        return class_names(dataset.dataset, field, inner, is_wrapped)
    if isinstance(dataset, ConcatDataset):
        parts = []
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - _length(part)
            inner = {row - start: label for row, label in labels.items() if start <= row < end}
            parts.append(class_names(part, field, inner, is_wrapped))
        return _joined(parts)
    if names := _stated_names(dataset, field):
        targets = getattr(dataset, "targets", ())
        if 0 < _length(targets) == _length(dataset):
            return names if all(targets[row] == label for row, label in labels.items()) else {}
        return {} if is_wrapped or getattr(dataset, "target_transform", None) else names
    match [each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, Dataset)]:
        case [wrapped] if wrapped is not dataset and _length(wrapped) == _length(dataset) > 0:
            return class_names(wrapped, field, labels, is_wrapped=True)
    return {}


def are_numbered_alike(first: dict[int, str], second: dict[int, str]) -> bool:
    """Returns whether the two agree: no label has two names, and no name has two labels."""
    return all(
        first[label] == name if label in first else name not in first.values() for label, name in second.items()
    )


def _joined(parts: list[dict[int, str]]) -> dict[int, str]:
    joined: dict[int, str] = {}
    for names in parts:
        require(
            are_numbered_alike(joined, names),
            "the parts of the data set number their classes differently, so one label would stand for several",
        )
        joined |= names
    return joined if all(parts) else {}


def _stated_names(dataset: Any, field: int | str) -> dict[int, str]:
    features, numbers = getattr(dataset, "features", None), getattr(dataset, "class_to_idx", None)
    names = getattr(features.get(field), "names", None) if isinstance(features, Mapping) else None
    if not names and isinstance(numbers, Mapping) and all(isinstance(x, Integral) for x in numbers.values()):
        return map_reduce(numbers, numbers.__getitem__, str, "+".join)  # Several names may share a label.
    names = names or getattr(dataset, "classes", None)
    return dict(enumerate(map(str, names))) if isinstance(names, list | tuple | np.ndarray) else {}


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except TypeError:
        return 0
