"""Trains a user's whole model, with its own output layer and loss, on a stream of tasks."""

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
    """A `Classifier` that trains your complete model in place, and adds no output layer to it.

    If the model is a `LightningModule`, only its `forward` is used. To use its `training_step` and its optimizer
    too, call `fit_tasks` instead.

    Args:
        model: Maps standardised samples to one logit for each class, in the order of the stream's `class_order`. On
            an Avalanche benchmark, output `c` stands for the label `c`.
        loss: A function of the logits and the labels.
        **settings: Any other arguments of `Classifier`. An `objective` is added to `loss`. If that objective has
            its own cross-entropy, it replaces the default loss.

    Example:
        ```python
        from lightning import Trainer
        from torch import nn

        from cl_replay.data import TaskStream
        from cl_replay.replay import Recipe
        from cl_replay.training import OwnModel

        network = nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
        module = OwnModel(network, learning=Recipe(epochs=2), seed=0)
        Trainer(max_epochs=-1, devices=1).fit(module, datamodule=TaskStream("digits", scenario="class"))
        print(module.metrics()["acc"])
        ```
    """

    backbone: nn.Module

    def __init__(
        self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy, **settings: Any
    ) -> None:
        self._loss_function = [loss]  # The list stops a loss module from being registered as a submodule.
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
    """Relabels a benchmark's stream so that output `c` stands for class `c`, as Avalanche's models expect."""
    layout, relabelled = stream.layout, copy.copy(stream)
    label_of: dict[int, Any] = dict(zip(chain(*layout.outputs), chain(*layout.classes), strict=True))
    labels: Any = layout.classes
    if [[label_of[unit] for unit in row] for row in layout.outputs] != labels:
        return stream  # The domain scenario was asked for, to put different labels on one output.
    scenario = layout.scenario
    if stream.scenario is None and scenario == "task":
        # The model is not given the task, so the task must not be used to mask its outputs.
        scenario = "class" if len(set(label_of.values())) == len(label_of) else "domain"
    table, store = [label_of[unit] for unit in range(len(label_of))], copy.copy(stream.store)
    store.train = store.train.relabelled(table)
    store.test = store.next = [test.relabelled(table) for test in store.test]
    relabelled.store, relabelled.layout = store, replace(layout, outputs=labels, scenario=scenario)
    return relabelled
