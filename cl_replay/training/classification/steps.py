"""An epoch's `Step` for each objective, update and retrieval."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.access import Batch, Outputs, Step
from cl_replay.replay.columns import joined
from cl_replay.replay.plan import PlannedStage
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import RETRIEVAL, Method
from cl_replay.training.classification.step_memory import FixedMemory


class Steps:
    def __init__(
        self,
        method: Method,
        forward: Forward,
        parameters: list[nn.Parameter],
        stage: PlannedStage,
        memory: FixedMemory,
        generator: Callable[[str], torch.Generator],
        stepped: Callable[[list[nn.Parameter], list[Tensor]], list[Tensor]],
    ) -> None:
        self.lent = LentColumns()
        self.method, self.forward, self.parameters, self.memory = method, forward, parameters, memory
        self.extra_samples = 0
        self.replayed: Batch | None = None
        """What the retrieval has picked for this step."""
        self._statistics = list(forward.network.batch_norms().buffers())
        self.by_part: dict[str, Step] = {}
        for key in dict.fromkeys([*method.objectives, *method.updates, *([RETRIEVAL] if method.retrieval else [])]):
            rng = generator(key)
            self.by_part[key] = Step(
                network=forward.network,
                parameters=parameters,
                task=forward.task,
                is_review=stage.is_review,
                state=method.state_of(key, parameters[0].device),
                generator=rng,
                memory_size=memory.size,
                draw=partial(self._draw, memory.draw, rng=rng),
                outputs=self._outputs,
                loss=self._loss,
                gradient=self._gradient,
                draw_replayable=partial(self._draw, memory.draw_replayable, rng=rng),
                stepped=partial(stepped, parameters),
            )

    def begin(self, batch: Batch, lr: float) -> None:
        for step in self.by_part.values():
            step.batch, step.lr = batch, lr
            step.memory_size, step.replayable = self.memory.size, len(self.memory.replayable)
        self.replayed = None
        self.lent.watch(batch.columns)

    def retrieve(self) -> None:
        """What it tries out is not trained on, so that moves neither the count nor BatchNorm's statistics."""
        retrieval, count = self.method.retrieval, self.extra_samples
        if retrieval is None or not len(self.memory.replayable):
            return
        statistics = [each.clone() for each in self._statistics] if retrieval.needs_network else []
        self.replayed = retrieval.pick(self.by_part[RETRIEVAL])
        require(isinstance(self.replayed, Batch), f"{type(retrieval).__name__}.pick must return a Batch")
        for own, before in zip(self._statistics, statistics, strict=False):
            own.copy_(before)
        self.extra_samples = count + len(self.replayed.y)
        if not len(self.replayed.y):
            self.replayed = None

    def batch_loss(self, batch: Batch) -> Tensor:
        parts = [batch]
        if self.replayed is not None:
            assert self.method.retrieval is not None
            whole = joined(batch, self.replayed)
            self.lent.watch(whole.columns)
            parts = [whole] if self.method.retrieval.loss == "mean" else [batch, self.replayed]
            for step in self.by_part.values():
                step.batch = whole
        self._latest = self.forward(parts[0])
        loss = self.method.loss(self._latest, self.by_part)
        for part in parts[1:]:
            loss = loss + self.method.loss(self.forward(part), self.by_part)
        return loss

    def outputs_of_new(self, count: int) -> Outputs:
        """Of the first `count` rows, as this step's forward pass gave them."""
        return _first_rows(self._latest, count)

    def change_gradient(self) -> None:
        for key, update in self.method.updates.items():
            update.gradient(self.by_part[key])

    @torch.no_grad()
    def after_step(self) -> None:
        for key, update in self.method.updates.items():
            update.after_step(self.by_part[key])

    def _draw(self, draw: Callable[[int, torch.Generator], Batch], count: int, rng: torch.Generator) -> Batch:
        batch = draw(count, rng)
        self.lent.watch(batch.columns)
        return batch

    def _outputs(self, batch: Batch, parameters: list[Tensor] | None = None) -> Outputs:
        if torch.is_grad_enabled():
            self.extra_samples += len(batch.y)
        if parameters is None:
            return self.forward(batch)
        names = {parameter: name for name, parameter in self.forward.network.named_parameters()}
        return self.forward(batch, {names[own]: x for own, x in zip(self.parameters, parameters, strict=True)})

    def _loss(self, batch: Batch, parameters: list[Tensor] | None = None) -> Tensor:
        return self.method.loss(self._outputs(batch, parameters), self.by_part)

    @torch.enable_grad()
    def _gradient(self, batch: Batch) -> list[Tensor]:
        parts = list(torch.autograd.grad(self._loss(batch), self.parameters, materialize_grads=True))
        if self.forward.processes == 1:
            return parts
        assert self.forward.shared_with is not None
        whole = self.forward.shared_with.reduce(torch.cat([part.flatten() for part in parts]), reduce_op="mean")
        return [
            flat.view_as(part) for flat, part in zip(whole.split([p.numel() for p in parts]), parts, strict=True)
        ]


def _first_rows(outputs: Outputs, count: int) -> Outputs:
    rows = {name: value[:count].detach() for name, value in vars(outputs).items() if isinstance(value, Tensor)}
    columns = {name: value[:count] for name, value in outputs.columns.items()}
    teacher = outputs.teacher and _first_rows(outputs.teacher, count)
    return replace(outputs, **rows, columns=columns, teacher=teacher)  # type: ignore[arg-type]
