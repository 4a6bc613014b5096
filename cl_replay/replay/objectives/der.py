"""DER++, from "Dark Experience for General Continual Learning: a Strong, Simple Baseline"."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.access import Outputs, Tensors, View
from cl_replay.replay.objectives.base import Objective, mean_where


class DERPlusPlus(Objective):
    """Replayed rows keep both their labels and the logits that they had when they were stored.

    Args:
        alpha: The weight of the squared distance from the stored logits.
        beta: The weight of the replayed rows' cross-entropy.
    """

    needs_replay = has_cross_entropy = True

    def __init__(self, alpha: float = 0.1, beta: float = 0.5) -> None:
        require(alpha >= 0 and beta >= 0, f"alpha and beta must be 0 or more, not {alpha} and {beta}")
        self.alpha = alpha
        self.beta = beta

    def on_store(self, view: View) -> Tensors:
        return {"stored": view.collect(lambda batch: batch.logits)}

    def loss(self, batch: Outputs) -> Tensor:
        entropy = cross_entropy(batch.logits, batch.y, reduction="none")
        loss = mean_where(entropy, ~batch.replayed)
        if "stored" in batch.columns:
            stored = batch.columns["stored"]
            known = stored.isfinite()
            drift = torch.where(known, batch.logits - stored, 0)
            loss = loss + self.alpha * mean_where(drift.square(), known)
        return loss + self.beta * mean_where(entropy, batch.replayed)
