"""The one path from raw samples to scores, which evaluation, `test` and `predict` all take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from cl_replay.data.image_files import in_batches
from cl_replay.data.task_stream import TaskStream
from cl_replay.devices import placed, send
from cl_replay.errors import DivergedError, require
from cl_replay.metric_table import MATRIX, TASK_IL_MATRIX, TOP5_MATRIX
from cl_replay.models.network import Network
from cl_replay.replay.part import defines
from cl_replay.replay.probe import evaluating
from cl_replay.training.classification.further_metrics import FurtherMetric, places
from cl_replay.training.classification.method import Method


@contextmanager
def evaluation_weights(network: Network, method: Method) -> Iterator[None]:
    """Meanwhile the network has the weights that an update wants evaluated, if one does."""
    weights = method.evaluation_weights(network.mean.device)
    own = network.state_dict() if weights else {}
    require(weights.keys() <= own.keys(), f"the network has no weights named {sorted(weights.keys() - own.keys())}")
    trained = {name: own[name].clone() for name in weights}
    try:
        for name, value in weights.items():
            own[name].copy_(value)
        yield
    finally:
        for name, value in trained.items():
            own[name].copy_(value)


def scores(
    network: Network, method: Method, x: Tensor, readouts: Sequence[str], are_features: bool = False
) -> list[Tensor]:
    """Of all outputs, by each of `readouts`, from one pass through the network."""
    features, logits = network(x, are_features=are_features)
    found = []
    for name in readouts:
        readout = method.readouts[name]
        require(
            name in method.fitted or not defines(readout, "fit"),
            f"{name} is not fitted to these weights: use a checkpoint from the end of a task of a run that had it",
        )
        fitted = placed(method.fitted.get(name, {}), x.device)
        own = readout.scores(features, logits, fitted)
        require(
            own.shape == logits.shape, f"{name} must score each of the {logits.shape[1]} outputs of each sample"
        )
        found.append(own)
    return found


class TaskAccuracy(Metric):
    """By task: among the outputs that a sample may use, among its own task's alone, and top-5. Then by class."""

    right: Tensor
    right_by_class: Tensor
    predicted: Tensor
    undefined: Tensor

    def __init__(self, tasks: int, outputs: int, **options: Any) -> None:
        super().__init__(**options)
        shapes = {"right": (3, tasks), "right_by_class": (tasks, outputs), "predicted": (outputs,), "undefined": ()}
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, scores: Tensor, labels: Tensor, task: int, closed: Tensor) -> None:
        self.undefined += (scores.isnan() & ~closed[0]).sum()
        scores = _among_open(scores, closed)
        guesses = scores.argmax(2)
        self.right[:, task] += torch.cat([guesses == labels, places(scores[0], labels)[None] < 5]).sum(1)
        self.right_by_class[task].index_add_(0, labels, (guesses[0] == labels).long())
        self.predicted.index_add_(0, guesses[0], torch.ones_like(labels))

    def compute(self) -> list[Tensor]:
        return [state.cpu() for state in (self.right, self.right_by_class, self.predicted, self.undefined)]


def _among_open(scores: Tensor, closed: Tensor) -> Tensor:
    """Even an output that a readout rules out beats one that the sample may not use."""
    return torch.where(closed, -torch.inf, scores.nan_to_num())


@dataclass
class Measurement:
    """By one readout."""

    rows: dict[str, list[float]]
    """A value for each task, by the name of the matrix."""
    right_by_class: Tensor
    """For each task and output."""
    predicted: Tensor
    """How often each output was chosen."""


@dataclass
class Evaluator:
    """One pass over the test data, which the processes divide among them."""

    network: Network
    method: Method
    stream: TaskStream
    trainer: Trainer
    batch_size: int
    further: Sequence[FurtherMetric] = ()
    _scores: dict[tuple[str, int], list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    @torch.no_grad()
    def measure(self, count: int, learned: int, readouts: list[str]) -> list[Measurement]:
        """On the first `count` tasks, by each readout. Values over all samples are of the first `learned`."""
        network, tests, features = self.network, self.stream.test[:count], self.stream.test_features
        device, processes = network.mean.device, self.trainer.world_size
        mine = slice(self.trainer.global_rank, None, processes)
        shape = count, network.hidden.shape[1]
        metrics = [TaskAccuracy(*shape, sync_on_compute=processes > 1).to(device) for _ in readouts]
        further = [metric for metric in self.further if metric.name != "top5"]
        with evaluating(network), evaluation_weights(network, self.method):
            for task, (x, y) in enumerate(tests):
                closed = torch.stack([network.hidden[task], ~network.owns[task]])[:, None]
                parts = (in_batches(part, self.batch_size, mine) for part in (features[task] if features else x, y))
                for batch in zip(*parts, strict=True):
                    inputs, labels = (send(part, device) for part in batch)
                    found = scores(network, self.method, inputs, readouts, bool(features))
                    for name, metric, own in zip(readouts, metrics, found, strict=True):
                        metric.update(own, labels, task, closed)
                        if further:
                            kept = _among_open(own, closed[0]).cpu(), labels.cpu()
                            self._scores.setdefault((name, task), []).append(kept)
        self._gather_scores()
        measurements, sizes = [], torch.tensor([len(y) for _, y in tests])
        for name, metric in zip(readouts, metrics, strict=True):
            right, by_class, predicted, undefined = metric.compute()
            if undefined:
                raise DivergedError(f"the readout {name} gave NaN as a score: training may have diverged")
            accuracies = (right.view(3, count).double() / sizes).tolist()
            rows = dict(zip((MATRIX, TASK_IL_MATRIX, TOP5_MATRIX), accuracies, strict=True))
            for each in further:
                row = rows[f"matrix_{each.name}"] = [self._value(each, name, [task]) for task in range(count)]
                whole = self._value(each, name, range(learned)) if network.shared_head else sum(row) / count
                rows[f"matrix_{each.name}_so_far"] = [*[torch.nan] * (learned - 1), whole]
            measurements.append(Measurement(rows, by_class.view(shape), predicted.view(-1)))
        return measurements

    def _gather_scores(self) -> None:
        if self.further and self.trainer.world_size > 1:
            shares: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(shares, self._scores)
            keys = {key for share in shares for key in share}
            self._scores = {key: [batch for share in shares for batch in share.get(key, [])] for key in keys}

    def _value(self, metric: FurtherMetric, readout: str, tasks: Sequence[int]) -> float:
        if any((readout, task) not in self._scores for task in tasks):
            return torch.nan
        batches = [batch for task in tasks for batch in self._scores[readout, task]]
        own, labels = map(torch.cat, zip(*batches, strict=True))
        return metric.of(own.double().softmax(1), labels)
