"""The loss of "Supervised Contrastive Replay"."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs
from cl_replay.replay.readouts import Head
from cl_replay.settings.type_checks import Positive, Range


class SupervisedContrastive(Objective):
    """Pulls together the projected features of samples of the same class, over a batch and its augmented view.

    It needs augmentation. It does not train the head, so use it with the readout `NearestMean`.

    Args:
        temperature: Divides the cosines between the projections.
        width: The size of a projection. The projecting network has one hidden layer, as wide as the features.
    """

    needs_features = needs_augmentation = True

    def __init__(
        self, temperature: Positive = 0.1, width: Annotated[int, Range(above=0, at_most=65_536)] = 128
    ) -> None:
        self.temperature, self.width = temperature, width

    def build(self, network: Any) -> nn.Module:
        features = network.num_features
        return nn.Sequential(nn.Linear(features, features), nn.ReLU(), nn.Linear(features, self.width))

    def loss(self, batch: Outputs) -> Tensor:
        raw = batch.step.outputs(batch.step.again(batch, augmented=False))
        points = batch.step.module(torch.cat([raw.features, batch.features]))
        # In single precision at least, since the temperature magnifies any rounding.
        with torch.autocast(points.device.type, enabled=False):
            points = normalize(points.to(torch.promote_types(points.dtype, torch.float32)))
            labels, is_self = batch.y.repeat(2), torch.eye(len(points), dtype=torch.bool, device=points.device)
            logs = (points @ points.T / self.temperature).masked_fill(is_self, -torch.inf).log_softmax(1)
            alike = (labels[:, None] == labels) & ~is_self
            return -(logs.where(alike, 0).sum(1) / alike.sum(1)).mean()

    def check_with(self, others: Combination) -> None:
        trains_head = any(getattr(part, "has_cross_entropy", False) for part in others.parts)
        require(
            trains_head or not any(isinstance(part, Head) for part in others.parts),
            "SupervisedContrastive trains no head: set model.readout to NearestMean, or add CrossEntropy",
        )
