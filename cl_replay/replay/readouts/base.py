"""The base class of readouts, and the default readout."""

from abc import abstractmethod

from torch import Tensor

from cl_replay.replay.part import Part
from cl_replay.replay.parts.access import Tensors, View

FACTOR = "calibration factor"
"""The key under which the calibration factor is stored among a readout's fitted tensors."""


class Readout(Part):
    """The base class of readouts, which turn features or logits into a prediction. Define `scores`, and often
    `fit`.
    """

    gives_logits = False
    """Set this if the scores are logits already. Otherwise the run fits a factor that calibrates them."""

    def fit(self, view: View) -> Tensors:
        """Returns the tensors that `scores` needs, by name. It is called before each evaluation.

        Args:
            view: The samples in the memory, with the weights that are about to be evaluated.
        """
        return {}

    @abstractmethod
    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        """Returns a score for each sample and output, in the shape of `logits`.

        Among the outputs that a sample may use, the one with the highest score is the prediction.

        Args:
            features: The backbone's output for a batch.
            logits: The head's logits for the batch, with no output hidden.
            fitted: What `fit` returned.
        """

    def calibrated_scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        scores = self.scores(features, logits, fitted)
        return scores * fitted[FACTOR] if FACTOR in fitted else scores


class Head(Readout):
    """Predicts the class with the highest logit. This is the default readout."""

    gives_logits = True

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return logits
