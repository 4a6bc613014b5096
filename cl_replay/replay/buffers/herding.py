"""The exemplars of "iCaRL: Incremental Classifier and Representation Learning"."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cl_replay.replay.buffers.base import Offer
from cl_replay.replay.buffers.class_balanced import ClassBalanced


class Herding(ClassBalanced):
    """`ClassBalanced`, but each next exemplar brings the exemplars' mean feature closest to that of their class."""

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
