"""Measuring a network for a similarity score, without changing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.similarity import Probe


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode; afterwards each layer has its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


@dataclass
class NetworkProbe(Probe):
    """Runs a model in evaluation mode, so its statistics and `.grad` fields stay as they are."""

    model: nn.Module
    shared: list[nn.Parameter]
    batches: Callable[[int], Iterable[Any]]
    summed_loss: Callable[[Any], Tensor]
    embed: Callable[[Any], Tensor]

    def gradient(self, task: int) -> Tensor:
        trained = [parameter for parameter in self.shared if parameter.requires_grad]
        require(trained, "a frozen backbone has no gradient: use the similarity FeatureDistance")
        total = trained[0].new_zeros(sum(parameter.numel() for parameter in trained))
        with evaluating(self.model), torch.enable_grad():
            for batch in self.batches(task):
                parts = torch.autograd.grad(self.summed_loss(batch), trained, materialize_grads=True)
                total += torch.cat([part.flatten() for part in parts])
        return total.cpu()

    def features(self, task: int) -> Tensor:
        with evaluating(self.model), torch.no_grad():
            return torch.cat([self.embed(batch).flatten(1).cpu() for batch in self.batches(task)])
