"""The gradient of each sample's own cross-entropy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.replay.parts.access import Batch, Tensors
from cl_replay.replay.similarity.probe import backward_in_evaluation, run_with

MOST_VALUES = 2**22
"""In the gradients that are held at once."""


def sample_gradients(network: Any, parameters: Tensors, batch: Batch) -> Iterator[tuple[slice, Tensors]]:
    """Some rows of the batch at a time, with each parameter's gradient for each of those rows."""

    def loss(weights: Tensors, x: Tensor, hidden: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(run_with(network, weights, x[None])[1][0].masked_fill(hidden, -torch.inf), y)

    count = max(1, MOST_VALUES // sum(map(Tensor.numel, parameters.values())))
    for rows in (slice(start, start + count) for start in range(0, len(batch.y), count)):
        inputs = batch.x[rows], network.hidden[batch.task[rows]], batch.y[rows]
        try:
            gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(parameters, *inputs)
        except RuntimeError:  # vmap is several times as quick, but cannot run a network that branches on its data.
            with backward_in_evaluation(network):
                losses = (loss(parameters, *sample) for sample in zip(*inputs, strict=True))
                found = [torch.autograd.grad(x, list(parameters.values()), materialize_grads=True) for x in losses]
            gradients = dict(zip(parameters, map(torch.stack, zip(*found, strict=True)), strict=True))
        yield rows, gradients
