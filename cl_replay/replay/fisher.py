"""The diagonal of the Fisher information, from each sample's own gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from cl_replay.errors import UsageError
from cl_replay.replay.access import Tensors, View

MOST_VALUES = 2**22
"""In the gradients of the samples that are taken together."""


def fisher_diagonal(view: View, parameters: Mapping[str, Tensor], labels: str) -> Tensors:
    """The mean over the view's samples of a log-probability's squared gradient. `labels` is as `EWC`'s `fisher`."""

    def log_probability(weights: Tensors, x: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
        _, logits = functional_call(view.network, weights, (x[None],))
        return logits[0].masked_fill(hidden, -torch.inf).log_softmax(0).masked_fill(~chosen, 0).sum()

    weights = {name: value.detach() for name, value in parameters.items()}
    sums = {name: torch.zeros_like(value) for name, value in weights.items()}
    size = min(128, max(1, MOST_VALUES // max(1, sum(value.numel() for value in weights.values()))))
    for batch in view.batches(size):
        logits, y = view.outputs(batch).logits, batch.y
        chances = logits.softmax(1)
        if labels == "sampled":
            y = torch.multinomial(chances.float().cpu(), 1, generator=view.generator)[:, 0].to(y.device)
        chosen = y[:, None] == torch.arange(logits.shape[1], device=y.device)
        shares = (chances * chosen).sum(1) if labels == "weighted" else torch.ones_like(chances[:, 0])
        try:
            gradients = vmap(grad(log_probability), (None, 0, 0, 0))(weights, batch.x, logits.isneginf(), chosen)
        except RuntimeError as error:
            raise UsageError(f"torch cannot take this network's gradient for each sample: {error}") from error
        for name, each in gradients.items():
            sums[name] += (shares @ each.reshape(len(y), -1).square()).view(sums[name].shape)
    return {name: total / view.size for name, total in sums.items()}
