"""An epoch's `Step` for each objective and update."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from cl_replay.replay.access import Batch, Outputs, Step
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import Method
from cl_replay.training.classification.pool import Pool


class Steps:
    """`memory` is called at the first draw, so that a method which never draws does not pay for it."""

    def __init__(
        self,
        method: Method,
        forward: Forward,
        parameters: list[nn.Parameter],
        is_review: bool,
        memory: Callable[[], Pool],
        memory_size: int,
        generator: Callable[[str], torch.Generator],
    ) -> None:
        self.method, self.forward, self.parameters = method, forward, parameters
        self.extra_samples = 0
        self._memory = cache(memory)
        self.by_part: dict[str, Step] = {}
        for key in (*method.objectives, *method.updates):
            rng = generator(key)
            self.by_part[key] = Step(
                network=forward.network,
                parameters=parameters,
                task=forward.task,
                is_review=is_review,
                state=method.state_of(key, parameters[0].device),
                generator=rng,
                memory_size=memory_size,
                draw=partial(self._draw, rng=rng),
                outputs=self._outputs,
                loss=self._loss,
                gradient=self._gradient,
            )

    def batch_loss(self, batch: Batch) -> Tensor:
        for step in self.by_part.values():
            step.batch = batch
        return self.method.loss(self.forward(batch), self.by_part)

    def change_gradient(self) -> None:
        for key, update in self.method.updates.items():
            update.gradient(self.by_part[key])

    @torch.no_grad()
    def after_step(self) -> None:
        for key, update in self.method.updates.items():
            update.after_step(self.by_part[key])

    def _draw(self, count: int, rng: torch.Generator) -> Batch:
        return self._memory().draw(count, rng)

    def _outputs(self, batch: Batch) -> Outputs:
        if torch.is_grad_enabled():
            self.extra_samples += len(batch.y)
        return self.forward(batch)

    def _loss(self, batch: Batch) -> Tensor:
        return self.method.loss(self._outputs(batch), self.by_part)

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
