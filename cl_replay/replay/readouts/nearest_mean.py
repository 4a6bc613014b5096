"""The nearest-mean-of-exemplars rule of "iCaRL: Incremental Classifier and Representation Learning"."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cl_replay.errors import require
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.readouts.base import Readout


class NearestMean(Readout):
    """Predicts the class whose kept samples have the nearest mean feature.

    Features and means are scaled to unit length, so the score is a cosine. A class with no kept sample scores below
    all others.

    Example:
        ```python
        from cl_replay.replay import Head, NearestMean
        from cl_replay.training import Classifier

        model = Classifier(readout=[Head(), NearestMean()])
        ```
    """

    needs_features = True

    def fit(self, view: View) -> Tensors:
        require(view.size, "NearestMean needs exemplars, and the buffer keeps none")
        return {"means": mean_directions(view)}

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return cosines(features, fitted["means"])


def mean_directions(view: View) -> Tensor:
    """Averages each class's features, with features and means at unit length. A class with no sample gets zeros."""
    sums: Any = sum(
        one_hot(batch.y, batch.logits.shape[1]).to(batch.features.dtype).T @ normalize(batch.features)
        for batch in map(view.outputs, view.batches())
    )
    return normalize(sums)


def cosines(features: Tensor, means: Tensor) -> Tensor:
    """Returns each sample's cosine to each class's mean. A class with no mean scores below all others."""
    return torch.where(means.any(1), normalize(features) @ means.to(features.dtype).T, -2)
