"""From a batch to the `Outputs` that objectives read, on one process or on several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from cl_replay.models.network import Network
from cl_replay.replay.parts.access import Batch, Outputs, Tensors
from cl_replay.replay.similarity.probe import evaluating, run_with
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
        self.processes = getattr(self.shared_with, "world_size", 1)
        self.rank, self.layers = getattr(self.shared_with, "global_rank", 0), method.layers
        self.statistics = {
            f"{path}.{name}": value
            for path, layer in self.network.backbone.named_modules(prefix="backbone")
            for name, value in layer.named_buffers(recurse=False)
        }

    def __call__(self, batch: Batch, weights: Tensors | None = None) -> Outputs:
        """`weights` stand in for the network's own of the same names."""
        run: Callable[..., Any] = self.run
        # Only a pass that trains the network's own weights moves its statistics.
        if weights is not None or (self.statistics and self.network.training and not torch.is_grad_enabled()):
            run = partial(self._look, weights or {})
        if batch.y.shape[0] >= 2 * self.processes:
            outputs = self._outputs(self.network, run, batch)
        else:
            with evaluating(self.network.batch_norms()):  # One sample has no batch statistics.
                outputs = self._outputs(self.network, run, batch)
        if self.teacher is not None and self.teacher.network is not None:
            with torch.no_grad():
                outputs.teacher = self._outputs(self.teacher.network, self.teacher.network, batch)
        return outputs

    def mean_over_processes(self, gradient: Tensor) -> Tensor:
        return self.shared_with.reduce(gradient.contiguous(), reduce_op="mean") if self.shared_with else gradient

    def _look(self, weights: Tensors, *inputs: Any) -> Any:
        statistics = {name: value.clone() for name, value in self.statistics.items()}
        return run_with(self.network, statistics | weights, *inputs)

    def _outputs(self, network: Any, run: Callable[..., Any], batch: Batch) -> Outputs:
        known = batch.features if batch.known and not self.layers else None
        x = batch.x if known is None else known
        if self.processes > 1:
            # A process with no share of a short batch still has to join the backward pass.
            mine = slice(min(self.rank, len(x) - 1), None, self.processes)
            x = x[mine]
        if self.layers:
            with network.recording(self.layers) as layers:
                features, logits = run(x)
        else:
            (features, logits), layers = run(x, None, known is not None), {}
        if self.processes > 1:
            features, logits, *inner = self._gathered([features, logits, *layers.values()], mine, len(batch.y))
            layers = dict(zip(layers, inner, strict=True))
        return Outputs(
            self.network.mask(logits, batch.task),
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
            layers=layers,
            ids=batch.ids,
        )

    def _gathered(self, answers: list[Tensor], mine: slice, size: int) -> list[Tensor]:
        """Each process has run its share and learns the others' answers, so any objective sees the whole batch."""
        assert self.shared_with is not None
        flat = [each.flatten(1) for each in answers]
        share = torch.cat(flat, 1) * (self.rank < size)
        own = share.new_zeros(size, share.shape[1])
        own[mine] = share
        whole = self.shared_with.reduce(own.detach().clone(), reduce_op="sum")
        # DDP averages the gradients, where their sum is wanted.
        parts = (whole + self.processes * (own - own.detach())).split([each.shape[1] for each in flat], 1)
        return [part.to(x.dtype).reshape(size, *x.shape[1:]) for part, x in zip(parts, answers, strict=True)]
