"""What a method's parts may do in a step: draw from the memory, run the network, and take gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.errors import UsageError, require
from cl_replay.replay.parts.access import Batch, Log, Outputs, Step, View
from cl_replay.replay.parts.columns import sample_keys
from cl_replay.replay.retrieval import Retrieval
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.classification.dropped_writes import LentColumns
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import BUFFER, RETRIEVAL
from cl_replay.training.classification.samples import StepMemory
from cl_replay.training.epoch import Epoch


@dataclass
class Steps:
    """Builds each part's `Step` for one epoch, and serves what the part asks of it."""

    forward: Forward
    memory: StepMemory
    epoch: Epoch
    parameters: list[nn.Parameter]
    is_review: bool
    generator: Callable[[str], torch.Generator]
    """For the part with this key."""
    loss: Callable[[Batch, Callable[[Batch], Outputs]], tuple[Tensor, Outputs]]
    stepped: Callable[[list[Tensor]], list[Tensor]]
    log: Log
    precision: str
    lent: LentColumns = field(default_factory=LentColumns)
    replayed: dict[int, Batch | None] = field(default_factory=dict)
    """What was retrieved for the latest batch, by that batch's number."""
    outputs: Outputs = field(init=False)
    """Those of the latest step's first pass."""

    def __post_init__(self) -> None:
        self.samples, self.network = self.memory.samples, self.forward.network
        self.method, self._default_dtype = self.samples.method, torch.get_default_dtype()
        self._new_labels = self.samples.stream.labels(self.samples.task).cpu().numpy()
        self.of_part = {key: self._step_for(key) for key in self.method.keys_in_steps}

    def retrieve(self, retrieval: Retrieval) -> Batch | None:
        """The rows that are replayed beside the step's new ones, if there are any."""
        if not len(self.memory.replayable):
            return None
        with ExitStack() as contexts:
            if self.precision != "32-true":
                contexts.enter_context(self._outside_precision())
            if retrieval.needs_network:
                contexts.enter_context(self._trying())
            picked = retrieval.pick(self.of_part[RETRIEVAL])
        require(isinstance(picked, Batch), f"{type(retrieval).__name__}.pick must return a Batch")
        self.epoch.extra_samples += picked.y.shape[0]
        return picked if picked.y.shape[0] else None

    def offer(self, batch: Batch, positions: Tensor) -> None:
        """Offers a step's new rows to an online buffer."""
        step, columns = self.of_part.get(BUFFER), self.method.stored_columns
        labels = self._new_labels[positions.numpy()]
        with self._trying() if step else nullcontext():
            taken = self.samples.learner.memory.observe(positions, labels, step and replace(step, batch=batch))
        if taken:
            self.memory.refresh()
            if recorded := self.method.record("on_store", len(labels), partial(self._view, batch)):
                columns.add(sample_keys({self.samples.task: positions}), recorded)
            columns.keep(torch.from_numpy(self.memory.keys))

    def _step_for(self, key: str) -> Step:
        rng = self.generator(key)
        return Step(
            network=self.network,
            parameters=self.parameters,
            task=self.samples.task,
            is_review=self.is_review,
            state=self.method.state_of(key, self.samples.device),
            generator=rng,
            memory_size=self.memory.size,
            draw=partial(self._draw, self.memory.draw, rng),
            draw_replayable=partial(self._draw, self.memory.draw_replayable, rng),
            kept=partial(self._draw, self.memory.take, rng),
            again=partial(self._again, rng),
            outputs=self._outputs,
            loss=self._loss,
            gradient=self._gradient,
            stepped=self.stepped,
            module=self.method.module_of(key, self.network),
            log=self.log,
            write=self.samples.write,
        )

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """What a retrieval or a buffer tries out is not trained on, so it moves neither the count nor BatchNorm."""
        count = self.epoch.extra_samples
        statistics = [(buffer, buffer.clone()) for buffer in self.forward.statistics.values()]
        yield
        self.epoch.extra_samples = count
        for buffer, before in statistics:
            buffer.copy_(before)

    @contextmanager
    def _outside_precision(self) -> Iterator[None]:
        """Lightning sets the precision for a training step, and the choice of rows must not depend on it."""
        inside = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            with torch.autocast(self.samples.device.type, enabled=False):
                yield
        finally:
            torch.set_default_dtype(inside)

    def _draw(self, draw: Callable[[Any, torch.Generator], Batch], rng: torch.Generator, which: Any) -> Batch:
        batch = draw(which, rng)
        self.lent.watch(batch.columns)
        return batch

    def _again(self, rng: torch.Generator, batch: Batch | Outputs, augmented: bool = True) -> Batch:
        if batch.ids is None:
            raise UsageError("again needs a batch that the run gave, or rows of one by batch.take")
        tasks = batch.task if isinstance(batch, Batch) else batch.tasks
        x = self.samples.stream.view(batch.ids, rng if augmented else None)
        return Batch(x, batch.y, tasks, batch.replayed, batch.columns, ids=batch.ids)

    def _outputs(self, batch: Batch, parameters: list[Tensor] | None = None) -> Outputs:
        if torch.is_grad_enabled():
            self.epoch.extra_samples += len(batch.y)
        if parameters is None:
            return self.forward(batch)
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return self.forward(batch, dict(zip(map(names.__getitem__, self.parameters), parameters, strict=True)))

    def _loss(self, batch: Batch, parameters: list[Tensor] | None = None) -> Tensor:
        return self.loss(batch, partial(self._outputs, parameters=parameters))[0]

    @torch.enable_grad()
    def _gradient(self, batch: Batch) -> list[Tensor]:
        gradient = torch.autograd.grad(self._loss(batch), self.parameters, materialize_grads=True)
        return list(map(self.forward.mean_over_processes, gradient))

    @contextmanager
    def _view(self, batch: Batch, key: str) -> Iterator[View]:
        """Of the step's new rows, with the answers of its own forward pass."""

        def answer(given: Batch) -> Outputs:
            if given is batch and not self.method.batch_changers and not torch.is_grad_enabled():
                return self.outputs.take(slice(len(batch.y)))
            with evaluating(self.network):
                return self.forward(given)

        step = self.of_part.get(key) or self._step_for(key)
        with torch.no_grad():
            yield View(
                *(self.network, step.task, list(range(step.task + 1)), step.state, step.generator),
                batches=lambda *size: iter([batch]),
                outputs=answer,
                device=self.samples.device,
                module=step.module,
                size=len(batch.y),
                only=_refuse_only,
                log=self.log,
                write=step.write,
            )


def _refuse_only(which: str) -> View:
    raise UsageError("with an online buffer, on_store sees the step's new rows alone: use view.only in after_task")
