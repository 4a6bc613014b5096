"""A linear probe in place of a head that has not been trained yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

PENALTY = 1e-3


@contextmanager
def fitted_outputs(head: nn.Linear, outputs: Tensor, features: Tensor, y: Tensor, hidden: Tensor) -> Iterator[None]:
    """Meanwhile these `outputs` of `head` minimise the mean cross-entropy, with an L2 penalty on their weights.

    `hidden` marks the outputs that each sample may not use. The fit starts from zero, so no seed affects it.
    """
    before, fitted = deepcopy(head.state_dict()), deepcopy(head).cpu().double()
    features, outputs = features.cpu().double(), outputs.cpu()
    fixed_logits = fitted(features).detach()
    weight, bias = (torch.zeros_like(each[outputs], requires_grad=True) for each in fitted.parameters())
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = fixed_logits.index_copy(1, outputs, linear(features, weight, bias))
        value = (
            cross_entropy(logits.masked_fill(hidden.cpu(), -torch.inf), y.cpu()) + PENALTY * weight.square().sum()
        )
        value.backward()
        return value

    if len(outputs):
        optimizer.step(loss)
    fitted.weight.data[outputs], fitted.bias.data[outputs] = weight.data, bias.data
    head.load_state_dict(fitted.state_dict())
    try:
        yield
    finally:
        head.load_state_dict(before)
