"""From "DER: Dynamically Expandable Representation for Class Incremental Learning", without its pruning."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Penalty
from cl_replay.replay.part import Combination, defines
from cl_replay.replay.parts.access import Outputs
from cl_replay.settings.type_checks import NonNegative


class Branches(nn.ModuleList):
    """Backbones side by side, whose features are joined."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x).flatten(1) for branch in self], 1)


class DynamicExpansion(Penalty):
    """Grows the network: each task freezes the backbone so far, and adds a trainable copy of its latest branch.

    The head reads the features of all branches. An auxiliary head reads only the new branch, and learns to tell the
    task's classes from each other and from all old classes taken as one.

    Args:
        weight: The weight of the auxiliary head's cross-entropy.

    Example:
        ```python
        from cl_replay.replay import BalancedSoftmax, DynamicExpansion, Herding
        from cl_replay.training import Classifier

        model = Classifier(buffer=Herding(2000), objective=[BalancedSoftmax(), DynamicExpansion()])
        ```
    """

    def __init__(self, weight: NonNegative = 1.0) -> None:
        self.weight = weight

    def build(self, network: Any) -> nn.Module:
        require(
            not network.takes_task,
            "DynamicExpansion cannot pass the task to its branches: use a backbone without takes_task",
        )
        network.backbone = Branches([network.backbone])
        return nn.Linear(network.num_features, 1 + network.num_outputs)

    def expand(self, network: Any, task: int) -> nn.Module:
        branches, width = network.backbone, network.num_features // len(network.backbone)
        if task:
            branches.append(copy.deepcopy(branches[-1]))
            network.freeze(branches[-2])
        return nn.Linear(width, 1 + network.num_outputs)  # Its output 0 stands for all other classes.

    def penalty(self, batch: Outputs) -> Tensor | float:
        if not batch.task or batch.step.is_review:
            return 0.0
        auxiliary, is_own = batch.step.module, batch.step.network.owns[batch.task]
        logits = auxiliary(batch.features[:, -auxiliary.in_features :])
        logits = logits.masked_fill(pad(~is_own, (1, 0)), -torch.inf)
        return self.weight * cross_entropy(logits, (batch.y + 1) * is_own[batch.y])

    def check_with(self, others: Combination) -> None:
        others.require_learning_in_turn(self)
        require(others.head, "DynamicExpansion widens our head, which OwnModel lacks: use Classifier")
        for part in others.parts:
            require(
                not (part.needs_features and (getattr(part, "needs_teacher", False) or defines(part, "build"))),
                f"{type(part).__name__} needs features of one width, and DynamicExpansion adds to them: keep one",
            )
