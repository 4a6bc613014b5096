"""Ridge's sums as if every class had the same number of samples.

They need the sum over classes of each class's mean outer product. While the classes are of one size, the plain sum
gives that, and otherwise it is one more matrix. Reweighting a class that grows takes that class's own sum.
"""

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.parts.access import Tensors
from cl_replay.replay.readouts.sums import add

BALANCED = "balanced xx"
ROOT_BYTES = 2**28
"""The most that is spent on the classes' own sums. The smallest classes keep theirs."""
LOST = (
    "model.readout.class_weight needs sums that this run did not keep: go on without it, "
    f"or start a new run with it and so few features that the classes' own sums fit in {ROOT_BYTES >> 20} MiB"
)


def count_task(state: Tensors, arriving: Tensor, width: int, is_needed: bool) -> None:
    """Adds a task's samples to the classes' counts, and reweighs the old ones. It comes before `add_samples`.

    Args:
        state: Ridge's sums.
        arriving: How many samples the task has of each class.
        width: The number of features.
        is_needed: Whether the readout is balanced. If not, what costs little is kept, so that it can become so.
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
    """The sum over classes of each class's mean outer product, unless a sum that it needs was not kept."""
    return state["xx"] / state["y"].max() if _is_even(state["y"]) else state.get(BALANCED)


def _choose_roots(state: Tensors, before: Tensor, width: int, room: int) -> None:
    """A class's own sum is kept as `root.T @ root`, and a root has no more rows than the class has samples."""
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
