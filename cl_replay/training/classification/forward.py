"""From a batch to the `Outputs` that objectives read, on one process or on several."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.func import functional_call

from cl_replay.models.network import Network
from cl_replay.replay.access import Batch, Outputs, Tensors
from cl_replay.replay.probe import evaluating
from cl_replay.training.classification.method import Method


class Forward:
    """`shared_with` are the processes that divide each batch among them."""

    def __init__(
        self,
        network: Network,
        task: int,
        method: Method,
        shared_with: Strategy | None = None,
        compiles: bool = False,
    ) -> None:
        self.network, self.task, self.shared_with = network, task, shared_with
        self.teacher, self.needs_old_heads = method.teacher, method.needs_old_heads
        # torch.compile finds the graphs of earlier epochs.
        self.run = torch.compile(network.forward) if compiles else network
        choices = (~self.network.hidden[: self.task + 1]).sum(1)
        self.choices, self.equal_choices = int(choices.max()), bool(choices.min() == choices.max())
        self.hides_none = int(choices.min()) == self.network.hidden.shape[1]
        self.processes = getattr(self.shared_with, "world_size", 1)
        self.statistics = {
            f"{path}.{name}": value
            for path, layer in self.network.backbone.named_modules(prefix="backbone")
            for name, value in layer.named_buffers(recurse=False)
        }

    def __call__(self, batch: Batch, weights: Tensors | None = None) -> Outputs:
        """`weights` stand in for the network's own of the same names."""

        def look(x: Tensor, **options: Any) -> Any:
            statistics = {name: value.clone() for name, value in self.statistics.items()}
            return functional_call(self.network, statistics | (weights or {}), (x,), options)

        # Only a pass that trains the network's own weights moves its statistics.
        trains = torch.is_grad_enabled() or not (self.statistics and self.network.training)
        network = self.run if weights is None and trains else look
        # One sample has no batch statistics.
        with evaluating(self.network.batch_norms()) if len(batch.y) < 2 * self.processes else nullcontext():
            outputs = self._outputs(network, batch)
        if self.teacher is not None and self.teacher.network is not None:
            with torch.no_grad():
                outputs.teacher = self._outputs(self.teacher.network, batch)
        return outputs

    def _outputs(self, network: Callable[..., Any], batch: Batch) -> Outputs:
        x = batch.x if batch.features is None else batch.features
        options = {} if batch.features is None else {"are_features": True}
        features, logits = (
            network(x, **options) if self.processes == 1 else self._shared(partial(network, **options), x)
        )
        return Outputs(
            logits.clone() if self.hides_none else self.network.mask(logits, batch.task),
            batch.y,
            batch.replayed,
            self.task,
            self.choices,
            old_heads=self.teacher.split(logits) if self.teacher and self.needs_old_heads else None,
            columns=batch.columns,
            inputs=batch.x,
            features=features,
            tasks=batch.task,
            unmasked=logits,
            equal_choices=self.equal_choices,
        )

    def _shared(self, network: Callable[[Tensor], Any], x: Tensor) -> tuple[Tensor, Tensor]:
        """Each process runs its share and learns the others' answers, so any objective sees the whole batch."""
        assert self.shared_with is not None
        size, rank = len(x), self.shared_with.global_rank  # type: ignore[attr-defined]
        # A process with no share of a short batch still has to join the backward pass.
        mine = slice(min(rank, size - 1), None, self.processes)
        features, logits = network(x[mine])
        share = torch.cat([features, logits], 1) * (rank < size)
        own = share.new_zeros(size, share.shape[1])
        own[mine] = share
        whole = self.shared_with.reduce(own.detach().clone(), reduce_op="sum")
        # DDP averages the gradients, where their sum is wanted.
        whole = whole + self.processes * (own - own.detach())
        width = features.shape[1]
        return whole[:, :width].to(features.dtype), whole[:, width:].to(logits.dtype)
