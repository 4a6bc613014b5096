"""Keeping the heads outside a stage as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class IdleHeads:
    """Weight decay and momentum move all rows of the heads' layer. Those that get no gradient are put back."""

    def __init__(self, heads: nn.Module, unused: Tensor) -> None:
        self.rows = unused.nonzero().flatten()
        self.bias = heads.bias if len(self.rows) and isinstance(heads, nn.Linear) else None
        self.parameters = [] if self.bias is None else list(heads.parameters())
        self.before = self._values()
        self.trained = torch.zeros_like(unused)

    def note_gradient(self) -> None:
        if self.bias is not None and self.bias.grad is not None:
            self.trained.logical_or_(self.bias.grad)

    def put_back(self) -> None:
        trained = self.trained[self.rows]
        for parameter, now, before in zip(self.parameters, self._values(), self.before, strict=True):
            chosen = torch.where(trained.view(-1, *[1] * (now.ndim - 1)), now, before)
            parameter.data.index_copy_(0, self.rows, chosen)

    @contextmanager
    def meanwhile_put_back(self) -> Iterator[None]:
        """For a look at the weights inside an epoch that leaves training as it is."""
        drifted = self._values()
        self.put_back()
        yield
        for parameter, values in zip(self.parameters, drifted, strict=True):
            parameter.data.index_copy_(0, self.rows, values)

    def _values(self) -> list[Tensor]:
        return [parameter.detach()[self.rows] for parameter in self.parameters]
