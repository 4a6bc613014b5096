"""A loss function as an objective."""

from collections.abc import Callable

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective
from cl_replay.replay.parts.access import Outputs


class OwnLoss(Objective):
    """Uses any function of logits and labels as the loss.

    The function sees only the outputs that each row may use, and the labels are numbered among those outputs.

    Args:
        function: A loss such as `torch.nn.CrossEntropyLoss(label_smoothing=0.1)`. It must return the mean over the
            batch.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.function = function

    def loss(self, batch: Outputs) -> Tensor:
        closed = batch.logits.isneginf()
        open_first = closed.byte().argsort(dim=1, stable=True)[:, : batch.choices]
        labels = (~closed).cumsum(1).gather(1, batch.y[:, None])[:, 0] - 1
        if isinstance(self.function, torch.nn.Module):
            self.function.to(labels.device)
        logits = batch.logits.gather(1, open_first)
        if batch.equal_choices:
            return self._checked(logits, labels)
        # Heads of different sizes get separate calls, since a loss such as label smoothing would read the padding.
        sizes = (~closed).sum(1)
        groups = {size: sizes == size for size in sizes.unique().tolist()}
        sums = [self._checked(logits[rows, :size], labels[rows]) * rows.sum() for size, rows in groups.items()]
        return torch.stack(sums).sum() / len(labels)

    def _checked(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = self.function(logits, labels)
        require(loss.ndim == 0, f"the loss must be one number for a batch, not of shape {tuple(loss.shape)}")
        return loss
