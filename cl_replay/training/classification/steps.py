"""What a method's parts may do in a step: draw from the memory, run the network, and take gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cl_replay.errors import UsageError, require
from cl_replay.replay.parts.access import UNSET, Batch, Log, Outputs, Step, View
from cl_replay.replay.parts.columns import joined
from cl_replay.replay.plan import PlannedStage
from cl_replay.replay.similarity.probe import evaluating
from cl_replay.training.classification.forward import Forward
from cl_replay.training.classification.method import BUFFER, RETRIEVAL
from cl_replay.training.classification.samples import SampleStore, StepMemory
from cl_replay.training.epoch import Epoch


@dataclass
class Steps:
    """Builds each part's `Step` for one epoch, and implements the functions that a `Step` offers."""

    forward: Forward
    samples: SampleStore
    stage: PlannedStage
    epoch: Epoch
    parameters: list[nn.Parameter]
    generator: Callable[[str], torch.Generator]
    """Returns the generator of the part with a given key."""
    loss: Callable[[Batch, Callable[[Batch], Outputs]], tuple[Tensor, Outputs]]
    stepped: Callable[[list[Tensor]], list[Tensor]]
    log: Log
    replayed: Batch | None = None
    """The buffered samples that were retrieved for the current step."""
    outputs: Outputs = UNSET
    """The outputs of the latest step's first forward pass."""

    def __post_init__(self) -> None:
        samples, retrieval = self.samples, self.samples.retrieval_in(self.stage)
        self.method, self.network = samples.method, samples.method.network
        memory = self.memory = StepMemory(samples, self.stage.tasks, is_filling=bool(retrieval))
        self.retrieval: Any = retrieval if samples.learner.strategy.replays else None
        self.offers_rows = memory.slots is not None and not memory.slots.offered
        """An online buffer is offered each sample once, in the task's first epoch."""
        self.lent = memory.lent
        self.of_part = {key: self._step_for(key) for key in self.method.keys_in_steps}
        self._new_labels = samples.stream.labels(samples.task).cpu().numpy()

    def retrieve(self) -> Batch | None:
        """The rows to replay beside the step's new ones, if there are any."""
        if not len(self.memory.replayable):
            return None
        retrieval = self.retrieval
        with self._trying() if retrieval.needs_network else nullcontext():
            picked = retrieval.pick(self.of_part[RETRIEVAL])
        require(isinstance(picked, Batch), f"{type(retrieval).__name__}.pick must return a Batch")
        self.epoch.extra_samples += picked.y.shape[0]
        return self.lent.watch(picked) if picked.y.shape[0] else None

    def join(self, batch: Batch, replayed: Batch) -> list[Batch]:
        """Returns a batch for each forward pass: one with all rows, or two if the retrieval sums two losses."""
        whole = self.lent.watch(joined(batch, replayed))
        for step in self.of_part.values():
            step.batch = whole
        return [whole] if self.retrieval.loss == "mean" else [batch, replayed]

    def offer(self, batch: Batch, number: int) -> None:
        """Offers a batch's new rows to an online buffer, after the last of the steps that train on them."""
        samples, memory, method = self.samples, self.memory, self.method
        if (number + 1) % method.retrieval.steps:  # type: ignore[union-attr]
            return
        rows, step = self.epoch.batches[number], self.of_part.get(BUFFER)
        positions = rows.numpy() - samples.stream.store.starts[samples.task]
        with self._trying() if step else nullcontext():
            taken = samples.learner.memory.observe(
                positions, self._new_labels[positions], step and replace(step, batch=batch)
            )
        if not taken:
            return
        memory.refresh()
        for step in self.of_part.values():
            step.memory_size, step.replayable = memory.size, len(memory.replayable)
        if recorded := method.record("on_store", len(positions), partial(self._view, batch)):
            method.stored_columns.add(samples.keys[rows], recorded)
        method.stored_columns.keep(torch.from_numpy(memory.keys))

    def _step_for(self, key: str) -> Step:
        memory, rng = self.memory, self.generator(key)
        return Step(
            network=self.network,
            parameters=self.parameters,
            task=self.samples.task,
            is_review=self.stage.is_review,
            state=self.method.state_of(key),
            generator=rng,
            memory_size=memory.size,
            replayable=len(memory.replayable),
            draw=partial(memory.draw, rng),
            draw_replayable=partial(memory.draw_replayable, rng),
            kept=partial(memory.take, rng),
            again=partial(self._again, rng),
            outputs=self._outputs,
            loss=self._loss,
            gradient=self._gradient,
            stepped=self.stepped,
            module=self.method.module_of(key),
            log=self.log,
            write=self.samples.write,
        )

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """A context for forward passes that only choose samples.

        They do not count as trained samples, and they leave BatchNorm's statistics unchanged.
        """
        count, statistics = self.epoch.extra_samples, self.forward.copied_statistics()
        yield
        self.epoch.extra_samples = count
        for name, buffer in self.forward.statistics.items():
            buffer.copy_(statistics[name])

    def _again(self, rng: torch.Generator, batch: Batch | Outputs, augmented: bool = True) -> Batch:
        if batch.ids is None:
            raise UsageError("again needs a batch that the run gave, or rows of one by batch.take")
        tasks = batch.task if isinstance(batch, Batch) else batch.tasks
        x = self.samples.stream.store.view(batch.ids, rng if augmented else None)
        return Batch(x, batch.y, tasks, batch.replayed, batch.columns, ids=batch.ids)

    def _outputs(self, batch: Batch, parameters: list[Tensor] | None = None) -> Outputs:
        if torch.is_grad_enabled():
            self.epoch.extra_samples += len(batch.y)
        if parameters is None:
            return self.forward(batch)
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return self.forward(batch, {names[x]: value for x, value in zip(self.parameters, parameters, strict=True)})

    def _loss(self, batch: Batch, parameters: list[Tensor] | None = None) -> Tensor:
        return self.loss(batch, partial(self._outputs, parameters=parameters))[0]

    @torch.enable_grad()
    def _gradient(self, batch: Batch) -> list[Tensor]:
        gradient = torch.autograd.grad(self._loss(batch), self.parameters, materialize_grads=True)
        return [self.forward.processes.reduce(each.contiguous()) for each in gradient]

    @contextmanager
    def _view(self, batch: Batch, key: str) -> Iterator[View]:
        """A view of the step's new rows, which reuses the outputs of the step's forward pass where it can."""

        def answer(given: Batch) -> Outputs:
            if given is batch and not self.method.batch_changers and not torch.is_grad_enabled():
                return self.outputs.take(slice(len(batch.y)))
            with evaluating(self.network):
                return self.forward(given)

        step = self.of_part.get(key) or self._step_for(key)
        with torch.no_grad():
            yield View(
                network=self.network,
                task=step.task,
                learned=list(range(step.task + 1)),
                state=step.state,
                generator=step.generator,
                batches=lambda size=None: iter([batch]),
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
