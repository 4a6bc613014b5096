"""DER++, from "Dark Experience for General Continual Learning: a Strong, Simple Baseline"."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective, mean_where
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.settings.type_checks import NonNegative, Range


class DERPlusPlus(Objective):
    """DER++, which trains replayed samples on their labels and on the logits that they had when they were stored.

    Args:
        alpha: The weight of the mean squared distance from the stored logits.
        beta: The weight of the replayed rows' cross-entropy.
        label_samples: If set, that cross-entropy is computed on a second draw of this many samples, as in the
            paper.

    Example:
        ```python
        from cl_replay.replay import DERPlusPlus, Recipe
        from cl_replay.training import Classifier

        model = Classifier(objective=DERPlusPlus(alpha=0.1, beta=0.5), learning=Recipe(mixing="share"))
        ```
    """

    needs_replay = has_cross_entropy = True

    def __init__(
        self,
        alpha: NonNegative = 0.1,
        beta: NonNegative = 0.5,
        label_samples: Annotated[int | None, Range(above=0)] = None,
    ) -> None:
        self.alpha = alpha
        self.beta = beta
        self.label_samples = label_samples

    def on_store(self, view: View) -> Tensors:
        return {"stored": view.collect(lambda batch: batch.logits)}

    def loss(self, batch: Outputs) -> Tensor:
        step, of_draw = batch.step, None
        if self.label_samples and not step.is_review and step.replayable:
            drawn = step.outputs(step.draw_replayable(self.label_samples))
            of_draw = cross_entropy(drawn.logits, drawn.y)
        return self.loss_of(batch.logits, batch.y, batch.replayed, batch.columns.get("stored"), of_draw)

    def loss_of(
        self, logits: Tensor, y: Tensor, replayed: Tensor, stored: Tensor | None, of_draw: Tensor | None = None
    ) -> Tensor:
        """Returns the loss of a batch, for use in your own training loop.

        Args:
            logits: The model's logits for the batch.
            y: The labels.
            replayed: For each row, whether it comes from the memory.
            stored: The stored logits, with `-inf` wherever there is none. It may be None if no row has any.
            of_draw: The cross-entropy of a second draw, to use in place of that of the replayed rows.
        """
        entropy = cross_entropy(logits, y, reduction="none")
        loss = mean_where(entropy, ~replayed)
        if stored is not None:
            known = stored.isfinite()
            loss = loss + self.alpha * mean_where(torch.where(known, logits - stored, 0).square(), known)
        return loss + self.beta * (mean_where(entropy, replayed) if of_draw is None else of_draw)

    def check_with(self, others: Combination) -> None:
        sums = others.retrieval is not None and others.retrieval.loss == "sum"
        require(not (sums and self.label_samples), "DER++ sums its terms itself: set model.retrieval.loss to mean")
