"""The output layer, whose groups of rows are the heads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from cl_replay.errors import require
from cl_replay.settings import Configurable


class OutputLayer(Configurable, ABC):
    @abstractmethod
    def build(self, features: int, outputs: int) -> nn.Module:
        """From features to logits. A parameter with a row for each output is kept idle, and grows, by rows."""


class Linear(OutputLayer):
    """Weights and a bias for each output."""

    def build(self, features: int, outputs: int) -> nn.Module:
        return nn.Linear(features, outputs)


class Cosine(OutputLayer):
    """The scaled cosine between the features and each output's weights, so that no class wins by its norm.

    From "Learning a Unified Classifier Incrementally via Rebalancing".

    Args:
        scale: What all cosines are multiplied by at the start.
        learns_scale: Whether that is trained.
    """

    def __init__(self, scale: float = 10.0, learns_scale: bool = True) -> None:
        require(0 < scale < math.inf, f"head.scale must be a number above 0, not {scale}")
        self.scale, self.learns_scale = scale, learns_scale

    def build(self, features: int, outputs: int) -> nn.Module:
        return CosineLayer(features, outputs, self.scale, self.learns_scale)


class CosineLayer(nn.Linear):
    def __init__(self, features: int, outputs: int, scale: float, learns_scale: bool) -> None:
        super().__init__(features, outputs, bias=False)
        self.scale = nn.Parameter(torch.tensor(float(scale)), requires_grad=learns_scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * linear(normalize(features), normalize(self.weight))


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
        for parameter, now, before in zip(self.parameters, self._values(), self.before, strict=True):
            chosen = torch.where(trained.view(-1, *[1] * (now.ndim - 1)), now, before)
            parameter.data.index_copy_(0, self.rows, chosen)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """`restore` for a look at the weights inside an epoch, which leaves training as it is."""
        drifted = self._values()
        self.restore()
        yield
        for parameter, values in zip(self.parameters, drifted, strict=True):
            parameter.data.index_copy_(0, self.rows, values)

    def _values(self) -> list[Tensor]:
        return [parameter.detach()[self.rows] for parameter in self.parameters]
