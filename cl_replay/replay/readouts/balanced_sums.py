"""The sums with which `Ridge` fits as if every class had the same number of samples.

That fit needs the mean outer product of each class's features, summed over the classes. While all classes have the
same size, this is a multiple of the plain sum of outer products. Otherwise it is kept as a second matrix. If a
class gains samples in a later task, its share of that matrix must be reweighted, which needs the class's own sum
too.
"""

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.parts.access import Tensors
from cl_replay.replay.readouts.sums import add

BALANCED = "balanced xx"
ROOT_BYTES = 2**28
"""The most memory to spend on the sums of single classes. If they do not all fit, the smallest classes keep theirs.
"""
LOST = (
    "model.readout.class_weight needs sums that this run did not keep: go on without it, "
    f"or start a new run with it and so few features that the classes' own sums fit in {ROOT_BYTES >> 20} MiB"
)


def count_task(state: Tensors, arriving: Tensor, width: int, is_needed: bool) -> None:
    """Adds a task's samples to the class counts, and reweights the classes that grow. Call it before `add_samples`.

    Args:
        state: Ridge's sums.
        arriving: How many samples the task has of each class.
        width: The number of features.
        is_needed: Whether the readout is balanced now. If it is not, only the cheap sums are kept, so that a later
            run can still turn balancing on.
    """
    total = mean_products(state) if "y" in state else arriving.new_zeros(width, width)
    add(state, "y", arriving)
    counts, before = state["y"], state["y"] - arriving
    for label in (before * arriving).nonzero().flatten().tolist():
        root = state.get(_root_key(label))
        change = 1 / counts[label] - 1 / before[label]
        total = None if total is None or root is None else total + change * (root.T @ root)
    state.pop(BALANCED, None)
    if not _is_even(counts):
        require(total is not None or not is_needed, LOST)
        if total is not None:
            state[BALANCED] = total
    _choose_roots(state, before, width, ROOT_BYTES if is_needed else 0)


def add_samples(state: Tensors, x: Tensor, members: Tensor) -> None:
    if BALANCED in state:
        state[BALANCED] = state[BALANCED] + x.T @ (x / (members @ state["y"])[:, None])
    for label in members.any(0).nonzero().flatten().tolist():
        if (key := _root_key(label)) in state:
            rows = torch.cat([state[key], x[members[:, label] > 0]])
            state[key] = torch.linalg.qr(rows, mode="r").R if len(rows) > x.shape[1] else rows


def mean_products(state: Tensors) -> Tensor | None:
    """Returns the sum over classes of each class's mean outer product, or None if the sums for it were not kept."""
    return state["xx"] / state["y"].max() if _is_even(state["y"]) else state.get(BALANCED)


def _choose_roots(state: Tensors, before: Tensor, width: int, room: int) -> None:
    """Chooses the classes whose own sums are kept within `room` bytes.

    A class's sum is stored as a matrix `root`, such that the sum is `root.T @ root`. For a small class this saves
    memory, because a root has no more rows than the class has samples.
    """
    for count, label in sorted((n, label) for label, n in enumerate(state["y"].tolist()) if n):
        root = state.pop(_root_key(label), None if before[label] else before.new_zeros(0, width))
        size = min(count, width) * width * before.element_size()
        if root is not None and size <= room:
            state[_root_key(label)] = root
            room -= size


def _is_even(counts: Tensor) -> bool:
    return bool(((counts == 0) | (counts == counts.max())).all())


def _root_key(label: int) -> str:
    return f"root of class {label}"
