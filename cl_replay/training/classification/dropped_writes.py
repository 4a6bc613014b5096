"""Detects changes that a part makes and that training would silently lose."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.parts.access import Batch, Tensors


class StrayWeights:
    """Finds weights that the loss depends on, but that the optimizer does not hold.

    If they get a gradient and still have not changed by the end of the epoch, nothing is training them.
    """

    def __init__(self, loss: Tensor, optimizer: torch.optim.Optimizer, states: Iterable[Tensors]) -> None:
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        kept = {value for state in states for value in state.values() if isinstance(value, Tensor)}
        leaves = [leaf for leaf in _leaves(loss) if isinstance(leaf, nn.Parameter) or leaf in kept]
        self.before = [(leaf, leaf.detach().clone()) for leaf in leaves if leaf not in trained]

    def check_moved(self) -> None:
        for leaf, before in self.before:
            require(
                leaf.grad is None or not leaf.grad.any() or not torch.equal(leaf, before),
                f"the loss uses weights of shape {tuple(leaf.shape)} that are not in the network, and so are never "
                "trained: return their module from build(network), or freeze them with requires_grad_(False)",
            )


class LentColumns:
    """Detects writes to a batch's columns. Those are copies, so such a write would never reach the buffer."""

    def __init__(self) -> None:
        self.columns: list[tuple[Tensors, set[Any]]] = []

    def watch(self, batch: Batch) -> Batch:
        if batch.columns:
            self.columns.append((batch.columns, _marks(batch.columns)))
        return batch

    def check_unchanged(self) -> None:
        while self.columns:
            columns, before = self.columns.pop()
            changed = sorted({name for name, *_ in _marks(columns) ^ before})
            require(
                not changed,
                f"a part wrote to batch.columns{changed}, which is a copy: use step.write or view.write",
            )


def _marks(columns: Tensors) -> set[Any]:
    """Each column's name, tensor and version, which a write raises. A set compares tensors by their identity."""
    return {(name, rows, rows._version) if isinstance(rows, Tensor) else (name,) for name, rows in columns.items()}


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]
