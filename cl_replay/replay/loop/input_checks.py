"""Checks of the data that a user's own training code gives to the loop or the plugin."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cl_replay.common.hashing import checksum, sha256
from cl_replay.common.seeding import isolated
from cl_replay.errors import UsageError, require
from cl_replay.settings.content import values_of

NOT_INDEXED = "a buffer picks samples by position, which an IterableDataset lacks: read it into a list"


def require_samples(data: Any, name: str) -> None:
    require(not isinstance(data, DataLoader), f"{name}: give each loader's .dataset")
    require(not isinstance(data, IterableDataset), f"{name}: {NOT_INDEXED}")
    require(
        hasattr(data, "__getitem__") and isinstance(data, Sized) and len(data),
        f"{name} must be a data set with samples and a length, such as a list",
    )


def require_same_classes(sets: dict[str, Any]) -> None:
    """Refuses Hugging Face data sets that have each numbered their own classes."""
    known: dict[tuple[str, int], tuple[str, str]] = {}
    for where, data in sets.items():
        features = getattr(data, "features", None)
        for column, feature in features.items() if isinstance(features, Mapping) else ():
            for label, name in enumerate(getattr(feature, "names", ())):
                other, there = known.setdefault((column, label), (name, where))
                require(
                    other == name,
                    f"{column} {label} is {other!r} in {there} and {name!r} in {where}: cast all to one ClassLabel",
                )


def as_text(sample: Any) -> str:
    """A text that is the same for equal samples, and differs for others."""
    sample = apply_to_collection(sample, Tensor, checksum, allow_frozen=True)
    return repr(
        values_of(
            apply_to_collection(sample, (np.ndarray, Image), lambda x: sha256([x.tobytes()]), allow_frozen=True)
        )
    )


def is_random(data: Any) -> bool:
    """Whether a data set changes its samples each time that they are read, as one with augmentation does."""
    with isolated(0):
        return any(as_text(data[row % len(data)]) != as_text(data[row % len(data)]) for row in range(16))


def as_classes(pairs: Iterable[tuple[Any, Any]], remedy: str) -> list[tuple[Any, Any]]:
    """Checks each sample's pair of a head and a label. With a generator, a failed read gets `remedy` too."""
    try:
        return [(head, _as_class(label)) for head, label in pairs]
    except (TypeError, LookupError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot find a sample's class ({error!r}): {remedy}, or use TaskBalanced or Reservoir"
        ) from error


def _as_class(label: Any) -> Any:
    value = label.item() if hasattr(label, "item") else label
    require(not isinstance(value, float) or value.is_integer(), f"{value} is not a class")
    hash(value)  # A list is no class either.
    return value
