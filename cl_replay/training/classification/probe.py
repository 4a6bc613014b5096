"""Measuring our own network, whose heads are known."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.models.head_fitting import fitted_outputs
from cl_replay.models.network import Network
from cl_replay.replay.similarity.probe import NetworkProbe, evaluating


class ClassifierProbe(NetworkProbe):
    """`tasks` are those with samples at hand, the new one last."""

    def __init__(self, network: Network, batches: Callable[[int], Iterable[Any]], tasks: list[int]) -> None:
        super().__init__(
            network,
            list(network.backbone.parameters()),
            batches,
            lambda batch: cross_entropy(network(batch.x, batch.task), batch.y, reduction="sum"),
            lambda batch: network.features(batch.x),
        )
        self.network, self.tasks = network, tasks

    def features(self, task: int) -> Tensor:
        with evaluating(self.network), torch.no_grad():
            return torch.cat([self._features(batch).cpu() for batch in self.batches(task)])

    def _features(self, batch: Any) -> Tensor:
        return self.embed(batch) if batch.features is None else batch.features

    @torch.no_grad()
    def losses(self, task: int) -> Tensor:
        with evaluating(self.network):
            answers = (
                (self.network(self._features(b), b.task, are_features=True), b.y) for b in self.batches(task)
            )
            parts = [cross_entropy(logits, y, reduction="none") for logits, y in answers]
        return torch.cat(parts).cpu()

    def fitted_head(self) -> AbstractContextManager[None]:
        network, new = self.network, self.tasks[-1]
        is_plain = type(network.heads) is nn.Linear and network.heads.bias is not None and not network.logit_layers
        require(is_plain, "fit_new_head needs the plain linear head: turn it off")
        assert isinstance(network.heads, nn.Linear)
        # Under a shared head the old classes compete with the new, so their memory has a say.
        batches = (batch for task in (self.tasks if network.shared_head else [new]) for batch in self.batches(task))
        with torch.no_grad(), evaluating(network):
            parts = [(self.embed(batch), batch.y, network.hidden[batch.task]) for batch in batches]
        untrained = (network.owns[new] & ~network.owns[:new].any(0)).nonzero().flatten()
        return fitted_outputs(network.heads, untrained, *map(torch.cat, zip(*parts, strict=True)))
