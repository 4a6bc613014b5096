"""The one path from raw samples to scores, which validation, `test` and `predict` all take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.common.devices import placed, send
from cl_replay.data.image_files import in_batches
from cl_replay.data.task_stream import TaskStream
from cl_replay.errors import DivergedError, require
from cl_replay.models.network import Network
from cl_replay.replay.part import defines
from cl_replay.replay.parts.access import Tensors
from cl_replay.results.metric_table import MATRIX, TASK_IL_MATRIX, TOP5_MATRIX
from cl_replay.training.classification.further_metrics import FurtherMetric, places
from cl_replay.training.classification.method import Method


class EvaluationBatch(NamedTuple):
    """Samples of one task. Where a frozen backbone's features have been computed in advance, `x` holds those."""

    x: Tensor
    y: Tensor
    task: int


def evaluation_batches(
    stream: TaskStream, tasks: int, size: int, device: torch.device, rank: int, processes: int
) -> Iterator[EvaluationBatch]:
    """One process's share of the first tasks' test sets. A process with no share repeats another's last sample."""
    for task, (x, y) in enumerate(stream.test[:tasks]):
        share = slice(min(rank, len(y) - 1), None, processes)
        samples = x if stream.test_features is None else stream.test_features[task]
        for inputs, labels in zip(in_batches(samples, size, share), in_batches(y, size, share), strict=True):
            yield EvaluationBatch(send(inputs, device), send(labels, device), task)


@contextmanager
def evaluation_weights(network: Network, method: Method) -> Iterator[None]:
    """Meanwhile the network has the weights that an update wants evaluated, if one does."""
    wanted = method.evaluation_weights(network.mean.device)
    weights = network.state_dict() if wanted else {}
    require(wanted.keys() <= weights.keys(), f"the network has no weights {sorted(wanted.keys() - weights.keys())}")
    trained = {name: weights[name].clone() for name in wanted}
    try:
        for name, value in wanted.items():
            weights[name].copy_(value)
        yield
    finally:
        for name, value in trained.items():
            weights[name].copy_(value)


def scores(
    network: Network, method: Method, x: Tensor, readouts: Sequence[str], are_features: bool = False
) -> list[Tensor]:
    """The logits, and then the scores of all outputs by each of `readouts`, from one pass through the network."""
    with evaluation_weights(network, method):
        features, logits = network(x, are_features=are_features)
    found = [logits]
    for name in readouts:
        readout = method.readouts[name]
        require(
            name in method.fitted or not defines(readout, "fit"),
            f"{name} is not fitted to these weights: use a checkpoint from the end of a task of a run that had it",
        )
        found.append(readout.scores(features, logits, placed(method.fitted.get(name, {}), x.device)))
        require(found[-1].shape == logits.shape, f"{name} must score all {logits.shape[1]} outputs of each sample")
    return found


class Evaluation:
    """One pass over the test sets. It keeps a few values for each sample, and averages them at the end."""

    def __init__(
        self, network: Network, method: Method, readouts: list[str], further: Sequence[FurtherMetric]
    ) -> None:
        self.network, self.method, self.readouts = network, method, readouts
        self.further = [metric for metric in further if metric.name != "top5"]
        self._batches: list[tuple[str, int, Tensors]] = []
        self.answers: dict[tuple[str, int], Tensors] = {}
        """After `gather`: by readout and task, for the tasks that have test samples."""

    def add(self, batch: EvaluationBatch, are_features: bool) -> Tensor:
        """Returns the head's cross-entropy."""
        x, y, task = batch
        # Mixed precision is for training alone.
        with torch.autocast(x.device.type, enabled=False):
            logits, *by_readout = scores(self.network, self.method, x, self.readouts, are_features)
        losses = cross_entropy(self.network.mask(logits, task), y, reduction="none")
        for name, raw in zip(self.readouts, by_readout, strict=True):
            # Even an output that a readout rules out beats one that the sample may not use.
            usable = self.network.mask(raw.nan_to_num(), task)
            answers = {
                "label": y,
                "guess": usable.argmax(1),
                "loss": losses,
                "is_nan": self.network.mask(raw, task).isnan().any(1),
                MATRIX: usable.argmax(1) == y,
                TASK_IL_MATRIX: raw.nan_to_num().masked_fill(~self.network.owns[task], -torch.inf).argmax(1) == y,
                TOP5_MATRIX: places(usable, y) < 5,
            }
            self._batches.append((name, task, answers | ({"scores": usable.cpu()} if self.further else {})))
        return losses.mean()

    def gather(self, test_sizes: list[int], processes: int) -> None:
        """Joins the batches of all processes."""
        shares: list[Any] = [[(*key, placed(x, torch.device("cpu"))) for *key, x in self._batches]] * processes
        if processes > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        batches = defaultdict(list)
        for name, task, answers in (batch for share in shares for batch in share):
            batches[name, task].append(answers)
        for (name, task), parts in batches.items():
            # The cut drops the samples that processes with no share have repeated.
            whole = {key: torch.cat([part[key] for part in parts])[: test_sizes[task]] for key in parts[0]}
            if whole["is_nan"].any():
                raise DivergedError(f"the readout {name} gave NaN as a score: training may have diverged")
            self.answers[name, task] = whole

    def means(self, readout: str, key: str, tasks: int) -> list[float]:
        found = (self.answers.get((readout, task)) for task in range(tasks))
        return [float(answers[key].double().mean()) if answers else math.nan for answers in found]

    def rows(self, readout: str, tasks: int, learned: int) -> dict[str, list[float]]:
        """A value for each task, by the name of its matrix. Values over all samples cover the first `learned`."""
        rows = {name: self.means(readout, name, tasks) for name in (MATRIX, TASK_IL_MATRIX, TOP5_MATRIX)}
        for metric in self.further:
            row = rows[f"matrix_{metric.name}"] = [self._value(metric, readout, [task]) for task in range(tasks)]
            whole = self._value(metric, readout, range(learned)) if self.network.shared_head else sum(row) / tasks
            rows[f"matrix_{metric.name}_so_far"] = [*[math.nan] * (learned - 1), whole]
        return rows

    def _value(self, metric: FurtherMetric, readout: str, tasks: Sequence[int]) -> float:
        if any((readout, task) not in self.answers for task in tasks):
            return math.nan
        usable, labels = (
            torch.cat([self.answers[readout, task][key] for task in tasks]) for key in ("scores", "label")
        )
        return metric.of(usable.double().softmax(1), labels)
