"""What was learned before a task, for the objectives that preserve it."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class OldHeads:
    """`heads` has a row for each old head, which is true at its outputs."""

    def __init__(self, heads: Tensor) -> None:
        self.heads = heads
        self._outputs = pad_sequence([row.nonzero().flatten() for row in heads], batch_first=True, padding_value=-1)

    def split(self, logits: Tensor) -> Tensor:
        """Unmasked logits as samples x old heads x classes, padded with `-inf`."""
        self._outputs = self._outputs.to(logits.device)
        return logits[:, self._outputs].masked_fill(self._outputs < 0, -torch.inf)
