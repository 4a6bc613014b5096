"""Picks out the logits of the heads that were trained before the current task, for distillation."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class OldHeads:
    """The outputs of the old heads. `heads` has a row of bools for each old head, which is true at its outputs."""

    def __init__(self, heads: Tensor) -> None:
        self.heads = heads
        self._outputs = pad_sequence([row.nonzero().flatten() for row in heads], batch_first=True, padding_value=-1)

    def split(self, logits: Tensor) -> Tensor:
        """Rearranges unmasked logits into the shape (samples, old heads, classes), padded with `-inf`."""
        self._outputs = self._outputs.to(logits.device)
        return logits[:, self._outputs].masked_fill(self._outputs < 0, -torch.inf)
