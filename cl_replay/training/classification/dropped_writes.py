"""Refusing what a part does that training would drop in silence."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.parts.access import Tensors


class StrayWeights:
    """Weights that a loss gives a gradient, and that the optimizer does not hold. Something else must move them."""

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
    """A batch's columns are copies, so a write to one would not reach the memory."""

    def __init__(self) -> None:
        self.columns: list[tuple[Tensors, dict[str, tuple[int, int]], list[Tensor]]] = []

    def watch(self, columns: Tensors) -> None:
        # The tensors are held, so that their ids are not used again.
        self.columns.append((columns, _marks(columns), list(columns.values())))

    def check_unchanged(self) -> None:
        lent, self.columns = self.columns, []
        for columns, before, _ in lent:
            if (now := _marks(columns)) != before:
                names = sorted({name for name, _ in now.items() ^ before.items()})
                require(
                    False, f"a part wrote to batch.columns{names}, which is a copy: use step.write or view.write"
                )


def _marks(columns: Tensors) -> dict[str, tuple[int, int]]:
    return {name: (id(rows), getattr(rows, "_version", 0)) for name, rows in columns.items()}


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]
