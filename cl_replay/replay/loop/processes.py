"""A user's own loop in several processes, as under torchrun or Accelerate."""

import os
from typing import TypeVar

from torch import distributed

T = TypeVar("T")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_first_process() -> bool:
    """Whether this process has rank 0, and so writes the files. torchrun sets `RANK` before the group is formed."""
    return not (distributed.get_rank() if is_distributed() else int(os.environ.get("RANK", "0")))


def of_first_process(value: T) -> T:
    """The first process's `value`. All processes must call this together."""
    values = [value]
    if is_distributed():
        distributed.broadcast_object_list(values)
    return values[0]
