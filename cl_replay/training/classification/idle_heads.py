"""Keeping the heads that a stage leaves out as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class IdleHeads:
    """Weight decay and momentum move all rows of the layer. Idle rows, which get no gradient, are restored."""

    def __init__(self, heads: nn.Module, unused: Tensor) -> None:
        self.rows = unused.nonzero().flatten()
        self.parameters = [x for x in heads.parameters() if len(self.rows) and x.shape[:1] == unused.shape]
        # The bias if there is one, which is quickest to read.
        self.witness = min((x for x in self.parameters if x.requires_grad), key=Tensor.numel, default=None)
        self.before = self._values()
        self.trained = torch.zeros_like(unused)

    def note_gradient(self) -> None:
        if self.witness is not None and (gradient := self.witness.grad) is not None:
            self.trained.logical_or_(gradient if gradient.ndim == 1 else gradient.flatten(1).any(1))

    def restore(self) -> None:
        trained = self.trained[self.rows]
        for parameter, before in zip(self.parameters, self.before, strict=True):
            is_trained = trained.view(-1, *[1] * (before.ndim - 1))
            parameter.data[self.rows] = parameter.data[self.rows].where(is_trained, before)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """`restore` for a look at the weights inside an epoch, which leaves training as it is."""
        drifted = self._values()
        self.restore()
        yield
        for parameter, values in zip(self.parameters, drifted, strict=True):
            parameter.data[self.rows] = values

    def _values(self) -> list[Tensor]:
        return [parameter.data[self.rows] for parameter in self.parameters]
