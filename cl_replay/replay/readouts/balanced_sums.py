"""Ridge's sums as if every class had the same number of samples.

They need the sum over classes of each class's mean outer product. While the classes are of one size, the plain sum
gives that, and otherwise it is one more matrix. Reweighting a class that grows takes that class's own sum.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cl_replay.errors import UsageError, require
from cl_replay.replay.parts.access import Tensors

BALANCED = "balanced xx"
ROOT_BYTES = 2**28
"""The most that is spent on the classes' own sums. The smallest classes keep theirs."""
LOST = (
    "model.readout.class_weight needs sums that this run did not keep: go on without it, "
    f"or start a new run with it and so few features that the classes' own sums fit in {ROOT_BYTES >> 20} MiB"
)


class Balancer:
    """Brings `state` up to date for one task. It must be made before the task is added to the plain sums.

    Args:
        arriving: How many samples the task has of each class.
        width: The number of features.
        is_needed: Whether the readout is balanced. If not, what costs little is kept, so that it can become so.
    """

    def __init__(self, state: Tensors, arriving: Tensor, width: int, is_needed: bool) -> None:
        before = state.get("y", torch.zeros_like(arriving))
        before = pad(before, (0, len(arriving) - len(before)))
        self.state, self.counts = state, before + arriving
        total = _mean_products(state) if before.any() else arriving.new_zeros(width, width)
        for label in ((before > 0) & (arriving > 0)).nonzero().flatten().tolist():
            root = state.get(_root_key(label))
            change = 1 / self.counts[label] - 1 / before[label]
            total = None if total is None or root is None else total + change * (root.T @ root)
        is_even = _is_even(self.counts)
        require(total is not None or is_even or not is_needed, LOST)
        state.pop(BALANCED, None)
        if total is not None and not is_even:
            state[BALANCED] = total
        self._choose_roots(before, width, ROOT_BYTES if is_needed else 0)

    def add(self, x: Tensor, members: Tensor) -> None:
        if BALANCED in self.state:
            self.state[BALANCED] = self.state[BALANCED] + x.T @ (x / (members @ self.counts)[:, None])
        for label in members.any(0).nonzero().flatten().tolist():
            if (key := _root_key(label)) in self.state:
                rows = torch.cat([self.state[key], x[members[:, label] > 0]])
                self.state[key] = torch.linalg.qr(rows, mode="r").R if len(rows) > x.shape[1] else rows

    def _choose_roots(self, before: Tensor, width: int, room: int) -> None:
        """A class's own sum is kept as `root.T @ root`, and a root has no more rows than the class has samples."""
        for count, label in sorted((n, label) for label, n in enumerate(self.counts.tolist()) if n):
            root = self.state.pop(_root_key(label), None if before[label] else before.new_zeros(0, width))
            size = min(count, width) * width * before.element_size()
            if root is not None and size <= room:
                self.state[_root_key(label)] = root
                room -= size


def balanced(state: Tensors) -> Tensors:
    """The plain sums, with each sample weighted as by scikit-learn's `class_weight="balanced"`."""
    products, counts = _mean_products(state), state["y"]
    if products is None:
        raise UsageError(LOST)
    size = counts.sum() / counts.count_nonzero()
    xy = state["xy"] * size / counts.clamp_min(1)
    return {"xx": size * products, "xy": xy, "x": xy.sum(1), "y": size * (counts > 0)}


def _mean_products(state: Tensors) -> Tensor | None:
    return state["xx"] / state["y"].max() if _is_even(state["y"]) else state.get(BALANCED)


def _is_even(counts: Tensor) -> bool:
    return bool(((counts == 0) | (counts == counts.max())).all())


def _root_key(label: int) -> str:
    return f"root of class {label}"
