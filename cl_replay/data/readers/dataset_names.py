"""The names that a PyTorch `Dataset` has for its labels, as torchvision and Hugging Face give them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from more_itertools import map_reduce
from torch.utils.data import ConcatDataset, Dataset, Subset

from cl_replay.errors import require


def class_names(dataset: Any, field: int | str, labels: dict[int, int], may_differ: bool = False) -> dict[int, str]:
    """By label. `labels` holds the label that was read for each row, which `may_differ` from the data set's own."""
    if isinstance(dataset, Subset):
        inner = {int(dataset.indices[row]): label for row, label in labels.items()}
        return class_names(dataset.dataset, field, inner, may_differ)
    if isinstance(dataset, ConcatDataset):
        parts = []
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - _length(part)
            inner = {row - start: label for row, label in labels.items() if start <= row < end}
            parts.append(class_names(part, field, inner, may_differ))
        return _joined(parts)
    names = _stated_names(dataset, field)
    if not names:
        match [each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, Dataset)]:
            case [wrapped] if wrapped is not dataset and _length(wrapped) == _length(dataset) > 0:
                return class_names(wrapped, field, labels, may_differ=True)
        return {}
    targets = getattr(dataset, "targets", ())
    if not 0 < _length(targets) == _length(dataset) or not _are_numbers(targets):
        return {} if may_differ or getattr(dataset, "target_transform", None) else names
    # A transform, a subclass or a wrapper may change labels. A name follows its samples, if they keep one label.
    pairs = {(label, int(targets[row])) for row, label in labels.items()}
    if all(label == target for label, target in pairs) and not may_differ:
        return names
    moved = {label: names[target] for label, target in pairs if target in names}
    return moved if len(moved) == len(pairs) == len({target for _, target in pairs}) else {}


def are_numbered_alike(first: dict[int, str], second: dict[int, str]) -> bool:
    """Whether no label has two names, and no name two labels."""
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
    if not names and isinstance(numbers, Mapping) and _are_numbers(numbers.values()):
        return map_reduce(numbers, numbers.__getitem__, str, "+".join)  # Several names may share a label.
    names = names or getattr(dataset, "classes", None)
    return dict(enumerate(map(str, names))) if isinstance(names, list | tuple | np.ndarray) else {}


def _are_numbers(values: Any) -> bool:
    return all(isinstance(x, Integral) for x in (values.tolist() if hasattr(values, "tolist") else values))


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except TypeError:
        return 0
