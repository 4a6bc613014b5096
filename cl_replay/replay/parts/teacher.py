"""What was learned before a task, for the objectives that preserve it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


@dataclass
class Teacher:
    outputs: Tensor
    """A row for each old head: the numbers of its outputs, padded with -1."""
    network: nn.Module | None = None
    """A frozen copy, if an objective needs one."""

    @classmethod
    def of(cls, heads: Tensor) -> "Teacher":
        """`heads` has a row for each old head, which is true at its outputs."""
        return cls(pad_sequence([head.nonzero().flatten() for head in heads], batch_first=True, padding_value=-1))

    def split(self, logits: Tensor) -> Tensor:
        """Unmasked logits as samples x old heads x classes, padded with `-inf`."""
        self.outputs = self.outputs.to(logits.device)
        return logits[:, self.outputs].masked_fill(self.outputs < 0, -torch.inf)
