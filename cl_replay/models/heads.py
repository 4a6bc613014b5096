"""The output layer, whose groups of rows are the heads."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from cl_replay.settings.description import Configurable
from cl_replay.settings.type_checks import Positive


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

    def __init__(self, scale: Positive = 10.0, learns_scale: bool = True) -> None:
        self.scale, self.learns_scale = scale, learns_scale

    def build(self, features: int, outputs: int) -> nn.Module:
        return CosineLayer(features, outputs, self.scale, self.learns_scale)


class CosineLayer(nn.Linear):
    def __init__(self, features: int, outputs: int, scale: float, learns_scale: bool) -> None:
        super().__init__(features, outputs, bias=False)
        self.scale = nn.Parameter(torch.tensor(float(scale)), requires_grad=learns_scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * linear(normalize(features), normalize(self.weight))
