"""A user's whole model and loss on a task stream."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cl_replay.checkpoints.run_state import RunState
from cl_replay.data.layout import Layout
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import require
from cl_replay.models.heads import Linear
from cl_replay.models.network import Network
from cl_replay.models.whole_model import LabelledModel, WholeModel
from cl_replay.replay.objectives import Objective, OwnLoss
from cl_replay.replay.parts.access import Batch
from cl_replay.replay.similarity import Probe
from cl_replay.replay.similarity.probe import LastLayerProbe
from cl_replay.training.classifier import Classifier

IGNORED = ("training_step", "configure_optimizers")


class OwnModel(Classifier):
    """Trains your model in place, with no heads added. Of a LightningModule it uses `forward` alone.

    Args:
        model: From standardised samples to a logit for each class, in the stream's class order. On an Avalanche
            benchmark, output `c` is the label `c`.
        loss: Of logits and labels. An `objective` among the settings is added to it, or replaces the default one
            if it has its own cross-entropy.
    """

    backbone: nn.Module

    def __init__(
        self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy, **settings: Any
    ) -> None:
        self._loss_function = [loss]  # In a list, or a module would count among the weights.
        super().__init__(backbone=model, **{"objective": [], **settings}, freeze_backbone=False)
        require(type(self.head) is Linear, "OwnModel adds no head: unset head, and build it into your model")
        self._notes = []
        is_lightning = isinstance(model, LightningModule)
        if ignored := [name for name in IGNORED if is_lightning and is_overridden(name, model, LightningModule)]:
            note = f"OwnModel uses the model's forward alone, not its {' or '.join(ignored)}. fit_tasks uses them."
            warnings.warn(note, stacklevel=3)
            self._notes.append(note)

    def objectives(self) -> list[Objective]:
        given, [loss] = super().objectives(), self._loss_function
        whole = [type(each).__name__ for each in given if getattr(each, "has_cross_entropy", False)]
        require(
            not whole or loss is cross_entropy,
            f"{', '.join(whole)} has its own cross-entropy, so loss= would add a second",
        )
        return given if whole else [OwnLoss(loss), *given]

    def adapt_stream(self, stream: TaskStream) -> TaskStream:
        return _with_labels_as_outputs(stream) if stream.layout.from_benchmark else stream

    def build_network(self, layout: Layout, saved: RunState | None) -> Network:
        require(
            not self.method.expanded, "this model has grown, so it cannot go back to a checkpoint: build it anew"
        )
        kind = LabelledModel if layout.from_benchmark else WholeModel
        return kind(self.backbone, **layout.network_arguments())

    def notes(self) -> list[str]:
        notes = super().notes() + self._notes
        if self.layout.outputs != self.layout.classes and not self.layout.from_benchmark:
            notes.append(
                "The model's outputs stand for the classes in the order of class_order, not for their labels."
            )
        return notes

    def network_probe(self) -> Probe:
        samples = self.samples

        def batches(task: int, size: int) -> Iterator[tuple[Batch, int]]:
            return ((batch, len(batch.y)) for batch in samples.in_order(samples.positions([task]), size))

        def loss(batch: Batch) -> Tensor:
            return cross_entropy(self.network(batch.x, batch.task), batch.y)

        return LastLayerProbe(self.network, batches, loss, samples.tasks, self.learning.batch_size)


def _with_labels_as_outputs(stream: TaskStream) -> TaskStream:
    """A benchmark's stream for a model that, as in Avalanche, has the output `c` for the class `c`."""
    layout, relabelled = stream.layout, copy.copy(stream)
    label_of: dict[int, Any] = dict(zip(chain(*layout.outputs), chain(*layout.classes), strict=True))
    labels: Any = layout.classes
    if [[label_of[unit] for unit in row] for row in layout.outputs] != labels:
        return stream  # The domain scenario was asked for, to put different labels on one output.
    scenario = layout.scenario
    if stream.scenario is None and scenario == "task":
        # Such a model takes no task label, so none may help it.
        scenario = "class" if len(set(label_of.values())) == len(label_of) else "domain"
    table, store = [label_of[unit] for unit in range(len(label_of))], copy.copy(stream.store)
    store.train = store.train.relabelled(table)
    store.test = store.next = [test.relabelled(table) for test in store.test]
    relabelled.store, relabelled.layout = store, replace(layout, outputs=labels, scenario=scenario)
    return relabelled
