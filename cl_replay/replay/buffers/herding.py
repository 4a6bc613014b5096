"""The exemplars of "iCaRL: Incremental Classifier and Representation Learning"."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cl_replay.replay.buffers.base import Offer
from cl_replay.replay.buffers.class_balanced import ClassBalanced


class Herding(ClassBalanced):
    """Keeps equally many samples of each class, chosen so that their mean feature is close to their class's.

    Args:
        capacity: The largest number of samples to keep in all. Room that a small class cannot fill goes to the
            others.
        per_class: The largest number of samples to keep of one class, even if there is room for more.

    Example:
        ```python
        from cl_replay.replay import Herding, NearestMean
        from cl_replay.training import Classifier

        model = Classifier(buffer=Herding(capacity=2000), readout=NearestMean())
        ```
    """

    needs_network = True

    def pick(self, offer: Offer, classes: list[tuple[Tensor, int]]) -> list[Tensor]:
        features = normalize(offer.probe.features(offer.task).double())
        return [rows[_herd(features[rows], count)] for rows, count in classes]


def _herd(features: Tensor, count: int) -> Tensor:
    mean, total = features.mean(0), torch.zeros_like(features[0])
    chosen = torch.empty(count, dtype=torch.long)
    for number in range(count):
        distances = ((total + features) / (number + 1) - mean).square().sum(1)
        distances[chosen[:number]] = torch.inf
        chosen[number] = distances.argmin()
        total += features[chosen[number]]
    return chosen
