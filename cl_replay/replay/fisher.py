"""The diagonal of the Fisher information, from each sample's own gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from cl_replay.errors import UsageError
from cl_replay.replay.access import Tensors, View
from cl_replay.replay.probe import run_with

MOST_VALUES = 2**22
"""In the gradients of the samples that are taken together."""
MOST_SAMPLES = 128


def fisher_diagonal(view: View, parameters: Mapping[str, Tensor], labels: str) -> Tensors:
    """The mean over the view's samples of a log-probability's squared gradient. `labels` is as `EWC`'s `fisher`."""
    sums = {name: torch.zeros_like(value) for name, value in parameters.items()}
    size = min(MOST_SAMPLES, max(1, MOST_VALUES // max(1, sum(value.numel() for value in sums.values()))))
    add_up = None
    for batch in view.batches(size):
        logits, y = view.outputs(batch).logits, batch.y
        chances = logits.softmax(1)
        if labels == "sampled":
            y = torch.multinomial(chances.float().cpu(), 1, generator=view.generator)[:, 0].to(y.device)
        chosen = y[:, None] == torch.arange(logits.shape[1], device=y.device)
        shares = (chances * chosen).sum(1) if labels == "weighted" else torch.ones_like(chances[:, 0])
        given = view.network, parameters, batch.x, logits.isneginf(), chosen, shares
        found = (add_up or _by_samples)(*given)
        if add_up is None:
            add_up = _by_layers if _agree(found, _by_layers(*given)) else _by_samples
        for name, total in sums.items():
            total += found[name]
    return {name: total / view.size for name, total in sums.items()}


def _log_probability(logits: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
    return logits.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(~chosen, 0).sum()


def _by_samples(
    network: nn.Module, parameters: Mapping[str, Tensor], x: Tensor, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensors:
    """The sum of the squared gradients, each times its share, for any network."""

    def of_sample(weights: Tensors, x: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
        return _log_probability(run_with(network, weights, x[None])[1][0], hidden, chosen)

    weights = {name: value.detach() for name, value in parameters.items()}
    try:
        gradients = vmap(grad(of_sample), (None, 0, 0, 0))(weights, x, hidden, chosen)
    except RuntimeError as error:
        raise UsageError(f"torch cannot take this network's gradient for each sample: {error}") from error
    return {
        name: (shares @ each.reshape(len(x), -1).square()).view(each.shape[1:]) for name, each in gradients.items()
    }


def _by_layers(
    network: nn.Module, parameters: Mapping[str, Tensor], x: Tensor, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensors:
    """The same for linear layers alone, where a sample's gradient is an outer product that need not be formed."""
    layers = {path: network.get_submodule(path) for path in (name.rpartition(".")[0] for name in parameters)}
    if any(type(layer) is not nn.Linear for layer in layers.values()):
        return {}
    paths, inputs, outputs = {layer: path for path, layer in layers.items()}, {}, {}

    def record(layer: nn.Module, given: Any, output: Tensor) -> Tensor:
        if given and given[0].shape[:-1] == x.shape[:1]:
            inputs[paths[layer]], outputs[paths[layer]] = given[0].detach(), output
        return output.clone()  # An activation may work in place.

    hooks = [layer.register_forward_hook(record) for layer in paths]
    with torch.enable_grad():
        try:
            total = _log_probability(network(x)[1], hidden, chosen)
        finally:
            for hook in hooks:
                hook.remove()
    gradients = torch.autograd.grad(total, list(outputs.values()), materialize_grads=True) if outputs else ()
    found = {}
    for path, gradient in zip(outputs, gradients, strict=True):
        squares = shares[:, None] * gradient.square()
        found[f"{path}.weight"] = squares.T @ inputs[path].square().to(squares.dtype)
        found[f"{path}.bias"] = squares.sum(0)
    return found


def _agree(right: Tensors, quick: Tensors) -> bool:
    """They do not if a layer runs twice, say, or shares its weights."""
    return all(name in quick and (x - quick[name]).norm() < 1e-4 * x.norm() for name, x in right.items())
