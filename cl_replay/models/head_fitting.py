"""Fits a linear probe, to stand in for a head that has not been trained yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

PENALTY = 1e-3


@contextmanager
def fitted_outputs(head: nn.Linear, outputs: Tensor, features: Tensor, y: Tensor, hidden: Tensor) -> Iterator[None]:
    """Within this context, some outputs of `head` are fitted to the features. Afterwards the head is restored.

    The fit minimises the mean cross-entropy plus an L2 penalty on the weights. It starts from zero, so it does not
    depend on a seed.

    Args:
        head: The output layer.
        outputs: The outputs to fit. The others keep their weights.
        features: The samples' features.
        y: The samples' labels.
        hidden: For each sample, a mask of the outputs that it may not use.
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
