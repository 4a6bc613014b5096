"""A user's own loop in several processes, as under torchrun or Accelerate."""

import os
from typing import TypeVar

from torch import distributed

T = TypeVar("T")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_first_process() -> bool:
    """Only that one writes files. torchrun says which it is before the processes have met."""
    return not (distributed.get_rank() if is_distributed() else int(os.environ.get("RANK", "0")))


def of_first_process(value: T) -> T:
    """All processes must call this together."""
    values = [value]
    if is_distributed():
        distributed.broadcast_object_list(values)
    return values[0]
