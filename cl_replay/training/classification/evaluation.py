"""The one path from raw samples to scores, which evaluation, `test` and `predict` all take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from cl_replay.data.image_files import in_batches
from cl_replay.data.task_stream import TaskStream
from cl_replay.devices import placed, send
from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay.part import defines
from cl_replay.replay.probe import evaluating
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
    """By task: among the outputs that a sample may use, among its own task's alone, and top-5."""

    right: Tensor
    predicted: Tensor
    undefined: Tensor

    def __init__(self, tasks: int, outputs: int, **options: Any) -> None:
        super().__init__(**options)
        for name, shape in (("right", (3, tasks)), ("predicted", (outputs,)), ("undefined", ())):
            self.add_state(name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, scores: Tensor, labels: Tensor, task: int, closed: Tensor) -> None:
        self.undefined += (scores.isnan() & ~closed[0]).sum()
        # Even an output that a readout rules out beats one that the sample may not use.
        scores = torch.where(closed, -torch.inf, scores.nan_to_num())
        guesses, own = scores.argmax(2), scores[0].gather(1, labels[:, None])
        # Of equal scores the first leads, as in argmax.
        is_earlier = torch.arange(scores.shape[2], device=labels.device) < labels[:, None]
        ahead = ((scores[0] > own) | ((scores[0] == own) & is_earlier)).sum(1)
        self.right[:, task] += torch.cat([guesses == labels, ahead[None] < 5]).sum(1)
        self.predicted.index_add_(0, guesses[0], torch.ones_like(labels))

    def compute(self) -> list[Tensor]:
        return [state.cpu() for state in (self.right, self.predicted, self.undefined)]


@dataclass
class Evaluator:
    """One pass over the test data, which the processes divide among them."""

    network: Network
    method: Method
    stream: TaskStream
    trainer: Trainer
    batch_size: int

    @torch.no_grad()
    def measure(self, count: int, readouts: list[str]) -> tuple[list[list[list[float]]], list[str]]:
        """`TaskAccuracy` on the first `count` tasks by each readout, and the first one's `rare_and_missed`."""
        network, tests, features = self.network, self.stream.test[:count], self.stream.test_features
        device, processes = network.mean.device, self.trainer.world_size
        mine = slice(self.trainer.global_rank, None, processes)
        shape = count, network.hidden.shape[1]
        metrics = [TaskAccuracy(*shape, sync_on_compute=processes > 1).to(device) for _ in readouts]
        with evaluating(network), evaluation_weights(network, self.method):
            for task, (x, y) in enumerate(tests):
                closed = torch.stack([network.hidden[task], ~network.owns[task]])[:, None]
                parts = (in_batches(part, self.batch_size, mine) for part in (features[task] if features else x, y))
                for batch in zip(*parts, strict=True):
                    inputs, labels = (send(part, device) for part in batch)
                    found = scores(network, self.method, inputs, readouts, bool(features))
                    for metric, own in zip(metrics, found, strict=True):
                        metric.update(own, labels, task, closed)
        right, predicted, undefined = zip(*(metric.compute() for metric in metrics), strict=True)
        for name, is_undefined in zip(readouts, undefined, strict=True):
            require(not is_undefined, f"the readout {name} gave NaN as a score: training may have diverged")
        accuracies = torch.stack(right).view(-1, 3, count).double() / torch.tensor([len(y) for _, y in tests])
        return accuracies.tolist(), rare_and_missed(self.stream, predicted[0].view(-1), count)


def rare_and_missed(stream: TaskStream, predicted: Tensor, count: int) -> list[str]:
    """The classes that are never predicted, and have under half of the test samples of the average class."""
    names, layout = [], stream.layout
    average = sum(len(y) for _, y in stream.test[:count]) / sum(map(len, layout.outputs[:count]))
    for task, (_, y) in enumerate(stream.test[:count]):
        outputs, sizes = layout.outputs[task], y.cpu().bincount(minlength=len(predicted))
        is_missed = ((predicted == 0) & (sizes > 0) & (sizes < max(average, len(y) / len(outputs)) / 2)).tolist()
        names += [
            name for output, name in zip(outputs, stream.layout.names[task], strict=True) if is_missed[output]
        ]
    return list(dict.fromkeys(names))
