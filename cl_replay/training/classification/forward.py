"""From a batch to the `Outputs` that objectives read, on one process or on several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl_replay.models.network import Network
from cl_replay.replay.parts.access import Batch, Outputs, Tensors
from cl_replay.replay.similarity.probe import evaluating, run_with
from cl_replay.training.classification.method import Method
from cl_replay.training.trainer.processes import ONE_PROCESS, Processes, share_of


class Forward:
    """Runs the network, and any teacher, on a batch.

    Under DDP, each of the `processes` runs a share of its rows.
    """

    def __init__(
        self, method: Method, task: int, processes: Processes = ONE_PROCESS, compiles: bool = False
    ) -> None:
        self.method, self.task, self.processes = method, task, processes
        network = self.network = method.network
        # torch.compile reuses the graphs that it compiled in earlier epochs.
        self.run = torch.compile(network.forward) if compiles else network
        self.choices = set((~network.hidden[: task + 1]).sum(1).tolist())
        """The distinct numbers of outputs that the tasks so far may use."""
        self.statistics = dict(network.backbone.named_buffers("backbone"))

    def __call__(self, batch: Batch, weights: Tensors | None = None) -> Outputs:
        """Runs the batch. Any `weights` are used in place of the network's own weights of the same names."""
        network, teacher = self.network, self.method.teacher
        run: Callable[..., Any] = self.run
        # Only a pass that trains the network's own weights moves its statistics.
        if weights or (self.statistics and network.training and not torch.is_grad_enabled()):
            run = partial(run_with, network, self.copied_statistics() | (weights or {}))
        if batch.y.shape[0] >= 2 * self.processes.world_size:
            outputs = self._outputs(network, run, batch)
        else:
            with evaluating(network.batch_norms()):  # One sample has no batch statistics.
                outputs = self._outputs(network, run, batch)
        if teacher:
            with torch.no_grad():
                outputs.teacher = self._outputs(teacher, teacher, batch)
        return outputs

    def copied_statistics(self) -> Tensors:
        return {name: value.clone() for name, value in self.statistics.items()}

    def _outputs(self, network: Network, run: Callable[..., Any], batch: Batch) -> Outputs:
        method, is_shared = self.method, self.processes.world_size > 1
        known = batch.features if batch.known and not method.layers else None
        x, tasks = batch.x if known is None else known, batch.task
        if is_shared:
            x, tasks = (each[share_of(self.processes, len(each))] for each in (x, tasks))
        if method.layers:
            with network.recording(method.layers) as layers:
                features, logits = run(x, tasks=tasks)
        else:
            (features, logits), layers = run(x, None, known is not None, tasks), {}
        if is_shared:
            features, logits, *inner = self._gathered([features, logits, *layers.values()], len(batch.y))
            layers = dict(zip(layers, inner, strict=True))
        return Outputs(
            self.network.mask(logits, batch.task),
            batch.y,
            batch.replayed,
            self.task,
            max(self.choices),
            old_heads=method.old_heads.split(logits) if method.old_heads else None,
            columns=batch.columns,
            inputs=batch.x,
            features=features,
            tasks=batch.task,
            unmasked=logits,
            equal_choices=len(self.choices) == 1,
            layers=layers,
            ids=batch.ids,
        )

    def _gathered(self, answers: list[Tensor], size: int) -> list[Tensor]:
        """Joins the outputs of all processes, so that an objective sees the whole batch.

        Gradients flow only through this process's own rows.
        """
        processes, flat = self.processes, [each.flatten(1) for each in answers]
        # A process with no share of a short batch adds zeros, since it still has to join the backward pass.
        share = torch.cat(flat, 1) * (processes.global_rank < size)
        mine = share.new_zeros(size, share.shape[1])
        mine[share_of(processes, size)] = share
        whole = processes.reduce(mine.detach().clone(), reduce_op="sum")
        # DDP averages the gradients, where their sum is wanted.
        parts = (whole + processes.world_size * (mine - mine.detach())).split([x.shape[1] for x in flat], 1)
        return [part.to(x.dtype).reshape(size, *x.shape[1:]) for part, x in zip(parts, answers, strict=True)]
