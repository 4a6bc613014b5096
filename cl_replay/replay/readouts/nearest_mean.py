"""The nearest-mean-of-exemplars rule of "iCaRL: Incremental Classifier and Representation Learning"."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cl_replay.errors import require
from cl_replay.replay.access import Tensors, View
from cl_replay.replay.readouts.base import Readout


class NearestMean(Readout):
    """The class whose exemplars' mean feature is nearest. Features and means are scaled to unit length.

    The score is the cosine to the mean. A class with no exemplar scores below all others.
    """

    needs_features = True

    def fit(self, view: View) -> Tensors:
        sums = None
        for batch in map(view.outputs, view.batches()):
            members = one_hot(batch.y, batch.logits.shape[1]).to(batch.features.dtype)
            part = members.T @ normalize(batch.features)
            sums = part if sums is None else sums + part
        require(sums is not None, "NearestMean needs exemplars, and the buffer keeps none")
        assert sums is not None
        return {"means": normalize(sums)}

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        means = fitted["means"]
        return torch.where(means.any(1), normalize(features) @ means.T, -2)
