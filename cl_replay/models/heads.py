"""The output layer, which turns features into logits. Each task's head is a group of its outputs."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from cl_replay.settings.description import Configurable
from cl_replay.settings.type_checks import Positive


class OutputLayer(Configurable, ABC):
    """The base class of output layers, which `model.head` chooses.

    One layer holds the outputs of all tasks, and the classifier masks those that a sample may not use.
    """

    @abstractmethod
    def build(self, features: int, outputs: int) -> nn.Module:
        """Returns a new module that maps a batch of features to logits.

        Give a parameter a row for each output if it belongs to single outputs. The rows of a head that a stage does
        not train then stay as they are, and rows are added when an extension brings new classes.

        Args:
            features: The number of features that the backbone gives.
            outputs: The number of outputs of all tasks together.
        """


class Linear(OutputLayer):
    """The usual linear output layer, with a weight vector and a bias for each output."""

    def build(self, features: int, outputs: int) -> nn.Module:
        return nn.Linear(features, outputs)


class Cosine(OutputLayer):
    """An output layer whose logit is the cosine between the features and the output's weights, times a scale.

    No class can then win just because its weights have a larger norm. It is from "Learning a Unified Classifier
    Incrementally via Rebalancing".

    Args:
        scale: The initial value of the factor by which all cosines are multiplied.
        learns_scale: Whether that factor is trained.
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
