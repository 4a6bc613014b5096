"""What a readout is, and the one that training itself uses."""

from abc import abstractmethod

from torch import Tensor

from cl_replay.replay.part import Part
from cl_replay.replay.parts.access import Tensors, View


class Readout(Part):
    gives_logits = False
    """Whether a softmax turns its scores into probabilities."""

    def fit(self, view: View) -> Tensors:
        """What `scores` needs. Called before each evaluation, with the memory and the weights to be evaluated."""
        return {}

    @abstractmethod
    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        """In the shape of `logits`. Of the outputs that a sample may use, the one that scores highest wins."""


class Head(Readout):
    """The network's own logits."""

    gives_logits = True

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return logits
