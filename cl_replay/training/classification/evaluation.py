"""The one path from raw samples to scores, which evaluation, `test` and `predict` all take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from cl_replay.data.task_stream import TaskStream
from cl_replay.data.tasks import Samples
from cl_replay.devices import placed, send
from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay.readouts import Readout
from cl_replay.training.classification.method import Method


def needs_fitting(readout: Readout) -> bool:
    return type(readout).fit is not Readout.fit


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
            name in method.fitted or not needs_fitting(readout),
            f"{name} is not fitted to these weights: use a checkpoint from the end of a task of a run that had it",
        )
        fitted = placed(method.fitted.get(name, {}), x.device)
        own = readout.scores(features, logits, fitted)
        require(
            own.shape == logits.shape, f"{name} must score each of the {logits.shape[1]} outputs of each sample"
        )
        found.append(own)
    return found


@torch.no_grad()
def count_right(
    network: Network, method: Method, names: list[str], tests: list[Samples], batch_size: int, are_features: bool
) -> tuple[Tensor, Tensor]:
    """As readouts x 2 x tasks: among the outputs that a sample may use, and among its own task's alone.

    Also how often the first readout chose each output.
    """
    device = network.mean.device
    right = torch.zeros(len(names), 2, len(tests), dtype=torch.long, device=device)
    undefined = torch.zeros(len(names), dtype=torch.bool, device=device)
    predicted = torch.zeros(network.hidden.shape[1], dtype=torch.long, device=device)
    for task, (x, y) in enumerate(tests):
        closed = torch.stack([network.hidden[task], ~network.owns[task]])[:, None]
        for start in range(0, len(y), batch_size):
            inputs, labels = (send(part[start : start + batch_size], device) for part in (x, y))
            for number, own in enumerate(scores(network, method, inputs, names, are_features)):
                undefined[number] |= (own.isnan() & ~closed[0]).any()
                # Even an output that a readout rules out beats one that the sample may not use.
                guesses = torch.where(closed, -torch.inf, own.nan_to_num()).argmax(2)
                right[number, :, task] += (guesses == labels).sum(1)
                predicted.index_add_(0, guesses[0], torch.full_like(labels, number == 0))
    for name, is_undefined in zip(names, undefined.tolist(), strict=True):
        require(not is_undefined, f"the readout {name} gave NaN as a score: training may have diverged")
    return right, predicted


def rare_and_missed(stream: TaskStream, predicted: Tensor, count: int) -> list[str]:
    """The classes that are never predicted, and have under half of an even share of their task's test samples."""
    names = []
    for task, (_, y) in enumerate(stream.test[:count]):
        outputs, sizes = stream.layout.outputs[task], y.cpu().bincount(minlength=len(predicted))
        is_missed = ((predicted == 0) & (sizes > 0) & (2 * len(outputs) * sizes < len(y))).tolist()
        names += [
            name for output, name in zip(outputs, stream.layout.names[task], strict=True) if is_missed[output]
        ]
    return list(dict.fromkeys(names))
