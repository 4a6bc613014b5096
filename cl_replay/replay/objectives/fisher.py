"""The diagonal of the Fisher information: the mean square of the gradient of each sample's own cross-entropy."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.replay.parts.access import Batch, Tensors, View
from cl_replay.replay.similarity.probe import backward_in_evaluation, run_with

MOST_VALUES = 2**22
"""The most numbers that the per-sample gradients may hold at one time."""


def of_view(view: View, parameters: Tensors, kind: str) -> Tensors:
    """Computes the information on a view's samples. `kind` is the argument `fisher` of `EWC`."""
    sums = {name: torch.zeros_like(each) for name, each in parameters.items()}
    for batch in view.batches():
        labels, shares = _targets(view.outputs(batch).logits, batch.y, kind, view.generator)
        for rows, gradients in sample_gradients(view.network, parameters, batch.replace(y=labels)):
            for name, gradient in gradients.items():
                sums[name] += torch.tensordot(shares[rows] / view.size, gradient.square(), 1)
    return sums


def of_answers(answers: Iterable[tuple[Tensor, Tensor]], parameters: Tensors, kind: str) -> Tensors:
    """Computes the information from any model's logits, one sample at a time.

    A sample may have several predictions, such as one for each token. The mean is taken over all predictions.
    """
    sums, count = [torch.zeros_like(each) for each in parameters.values()], 0
    for logits, labels in answers:
        labels, shares = _targets(logits.detach(), labels, kind, None)
        loss = cross_entropy(logits, labels, reduction="none") @ shares.sqrt()
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        torch._foreach_addcmul_(sums, gradients, gradients)
        count += len(labels)
    return {name: total / count for name, total in zip(parameters, sums, strict=True)}


def _targets(logits: Tensor, labels: Tensor, kind: str, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """The labels whose gradients are taken, and how much each counts."""
    chances = logits.softmax(1)
    if kind == "sampled":
        labels = torch.multinomial(chances.float().cpu(), 1, generator=rng)[:, 0].to(labels)
    shares = chances.gather(1, labels[:, None])[:, 0]
    return labels, shares if kind == "weighted" else torch.ones_like(shares)


def sample_gradients(network: Any, parameters: Tensors, batch: Batch) -> Iterator[tuple[slice, Tensors]]:
    """Yields a few rows of the batch at a time, with each parameter's gradient for each of those rows."""

    def loss(weights: Tensors, x: Tensor, task: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(run_with(network, weights, x[None], task[None])[0], y)

    count = max(1, MOST_VALUES // sum(map(Tensor.numel, parameters.values())))
    for rows in (slice(start, start + count) for start in range(0, len(batch.y), count)):
        inputs = batch.x[rows], batch.task[rows], batch.y[rows]
        try:
            gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(parameters, *inputs)
        except RuntimeError:  # vmap is several times as quick, but cannot run a network that branches on its data.
            with backward_in_evaluation(network):
                losses = (loss(parameters, *sample) for sample in zip(*inputs, strict=True))
                found = [torch.autograd.grad(x, list(parameters.values()), materialize_grads=True) for x in losses]
            gradients = dict(zip(parameters, map(torch.stack, zip(*found, strict=True)), strict=True))
        yield rows, gradients
