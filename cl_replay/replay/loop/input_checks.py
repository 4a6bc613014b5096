"""Checks of the data that a user's own training code gives to the loop or the plugin."""

from collections.abc import Iterable, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from cl_replay.errors import UsageError, require

NOT_INDEXED = "a buffer picks samples by position, which an IterableDataset lacks: read it into a list"


def require_samples(data: Any, name: str) -> None:
    require(not isinstance(data, DataLoader), f"{name}: give each loader's .dataset")
    require(not isinstance(data, IterableDataset), f"{name}: {NOT_INDEXED}")
    require(
        hasattr(data, "__getitem__") and isinstance(data, Sized) and len(data),
        f"{name} must be a data set with samples and a length, such as a list",
    )


def as_classes(pairs: Iterable[tuple[Any, Any]], remedy: str) -> list[tuple[Any, Any]]:
    """Checks each sample's head and label. If `pairs` is lazy, a failure to read one gets the advice too."""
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
