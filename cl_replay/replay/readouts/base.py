"""What a readout is, and the one that training itself uses."""

from abc import abstractmethod

from torch import Tensor

from cl_replay.replay.part import Part
from cl_replay.replay.parts.access import Tensors, View

FACTOR = "calibration factor"
"""Its key among what a readout has fitted."""


class Readout(Part):
    gives_logits = False
    """Whether a softmax turns its scores into probabilities. If not, a factor is fitted that makes it so."""

    def fit(self, view: View) -> Tensors:
        """What `scores` needs. Called before each evaluation, with the memory and the weights to be evaluated."""
        return {}

    @abstractmethod
    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        """In the shape of `logits`. Of the outputs that a sample may use, the one that scores highest wins."""

    def calibrated_scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        scores = self.scores(features, logits, fitted)
        return scores * fitted[FACTOR] if FACTOR in fitted else scores


class Head(Readout):
    """The network's own logits."""

    gives_logits = True

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return logits
