"""Checks of the seed and the data that a user's own training code gives to the loop or the plugin."""

import os
import sys
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cl_replay.common.seeding import resolve_seed
from cl_replay.errors import UsageError, require
from cl_replay.replay.buffers import Memory, PerClass

NOT_INDEXED = "a buffer picks samples by position, which an IterableDataset lacks: read it into a list"
MANY_CLASSES = 10


def run_seed(given: int | None) -> int:
    """The given seed, or else the global one."""
    seed = resolve_seed(given)
    # Only `seed_everything` leaves a record of the user's seed, against which the global one can be checked.
    if given is None and "transformers.trainer" in sys.modules and os.environ.get("PL_GLOBAL_SEED") != str(seed):
        warnings.warn(
            f"this run takes the global seed, {seed}, which a Hugging Face Trainer resets when it is built: "
            "pass seed= here and to TrainingArguments",
            stacklevel=3,
        )
    return seed


def require_samples(data: Any, name: str) -> None:
    require(not isinstance(data, DataLoader), f"{name}: give each loader's .dataset")
    require(not isinstance(data, IterableDataset), f"{name}: {NOT_INDEXED}")
    require(
        hasattr(data, "__getitem__") and isinstance(data, Sized) and len(data),
        f"{name} must be a data set with samples and a length, such as a list",
    )


@contextmanager
def finding_classes(remedy: str) -> Iterator[None]:
    """Turns any failure to read a sample's class into advice."""
    try:
        yield
    except (TypeError, KeyError, IndexError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot find a sample's class ({error!r}): {remedy}, or use TaskBalanced or Reservoir"
        ) from error


def as_class(label: Any) -> Any:
    value = label.item() if hasattr(label, "item") else label
    require(not isinstance(value, float) or value.is_integer(), f"{value} is not a class")
    hash(value)  # A list is no class either.
    return value


def warn_if_not_classes(memory: Memory, labels: Tensor) -> None:
    """After a task is stored. `PerClass` has no capacity, so whole-number regression targets let it keep all."""
    classes, kept = len(labels.unique()), memory.sizes[-1]
    if isinstance(memory.buffer, PerClass) and classes > MANY_CLASSES and kept > len(labels) / 2:
        warnings.warn(
            f"the buffer PerClass keeps {kept:,} of this task's {len(labels):,} samples, since it finds "
            f"{classes:,} classes: if the targets are not classes, use TaskBalanced or Reservoir",
            stacklevel=2,
        )
