"""Settings of the allocator and the garbage collector. They are process-wide, so only the command applies them."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@contextmanager
def tuned_allocator() -> Iterator[None]:
    # Lightning sets this so that it can fork, which we never do. With it, a CUDA build of torch that has no
    # GPU searches for one again at every optimizer step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    # By default glibc returns each large activation to the system, and faults its pages in again next step.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        mallopt(M_TRIM_THRESHOLD, 2**30)
    # Each full garbage collection would walk all that the libraries made on import.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
