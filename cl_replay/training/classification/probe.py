"""Lets similarity measures and buffers read features, losses and gradients from a `Classifier`'s network."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cl_replay.errors import require
from cl_replay.models.head_fitting import fitted_outputs
from cl_replay.replay.parts.access import Batch
from cl_replay.replay.similarity.probe import NetworkProbe, evaluating
from cl_replay.training.classification.samples import SampleStore


class ClassifierProbe(NetworkProbe):
    def __init__(self, samples: SampleStore) -> None:
        network = self.network = samples.method.network
        self.tasks = samples.tasks
        super().__init__(
            network,
            list(network.backbone.parameters()),
            lambda task: samples.in_order(samples.positions([task])),
            lambda batch: cross_entropy(network(batch.x, batch.task), batch.y, reduction="sum"),
            lambda batch: network.features(batch.x, batch.task),
        )

    def features(self, task: int) -> Tensor:
        return self._collect(task, lambda features, batch: features)

    def losses(self, task: int) -> Tensor:
        def loss(features: Tensor, batch: Batch) -> Tensor:
            return cross_entropy(self.network(features, batch.task, are_features=True), batch.y, reduction="none")

        return self._collect(task, loss)

    @torch.no_grad()
    def _collect(self, task: int, measure: Callable[[Tensor, Batch], Tensor]) -> Tensor:
        rows = []
        with evaluating(self.network):
            for batch in self.batches(task):
                rows.append(measure(self.embed(batch) if batch.features is None else batch.features, batch).cpu())
        return torch.cat(rows)

    def fitted_head(self) -> AbstractContextManager[None]:
        network, new = self.network, self.tasks[-1]
        heads: Any = network.heads
        is_plain = type(heads) is nn.Linear and heads.bias is not None and not network.logit_layers
        require(is_plain, "fit_new_head needs the plain linear head: turn it off")
        # Under a shared head the old classes compete with the new, so their memory has a say.
        batches = (batch for task in (self.tasks if network.shared_head else [new]) for batch in self.batches(task))
        with torch.no_grad(), evaluating(network):
            parts = [(self.embed(batch), batch.y, network.hidden[batch.task]) for batch in batches]
        _, is_new = network.old_and_new(new)
        return fitted_outputs(heads, is_new.nonzero().flatten(), *map(torch.cat, zip(*parts, strict=True)))
