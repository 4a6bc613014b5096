"""A layer that corrects logits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

PULL = 1e-4
"""The weight of a penalty on the correction, which keeps the fit finite even if the samples are separable."""


class ScaleAndShift(nn.Module):
    """Multiplies each logit by a scale and adds a shift. Both are set by `fit`, and not by the optimizer."""

    scale: Tensor
    shift: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(outputs))
        self.register_buffer("shift", torch.zeros(outputs))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.shift

    @torch.enable_grad()
    def fit(self, logits: Tensor, labels: Tensor, outputs: Tensor) -> tuple[float, float]:
        """Fits one scale and one shift, shared by the `outputs` that are true, to minimise the cross-entropy."""
        logits, labels, chosen = logits.cpu().double(), labels.cpu(), outputs.cpu()
        change = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            corrected = logits + chosen * change[1] + logits.where(chosen, 0) * change[0]
            value = cross_entropy(corrected, labels) + PULL * change.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        scale, shift = 1 + change[0].item(), change[1].item()
        self.scale[outputs], self.shift[outputs] = scale, shift
        return scale, shift
