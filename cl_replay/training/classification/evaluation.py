"""One pass over the test sets, in `fit`, `validate` or `test`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.common.devices import CPU, placed, send
from cl_replay.data.image_files import in_batches
from cl_replay.data.tasks import Samples
from cl_replay.errors import DivergedError
from cl_replay.replay.parts.access import Tensors
from cl_replay.results.metric_table import MATRIX, TASK_IL_MATRIX, TOP5_MATRIX
from cl_replay.training.classification.further_metrics import FurtherMetric, is_in_top5
from cl_replay.training.classification.method import Method
from cl_replay.training.trainer.processes import Processes, gather, share_of

Answers = dict[int, Tensors]
"""One readout's results. For each task with test samples, it has tensors with an entry for each sample."""


class EvaluationBatch(NamedTuple):
    """Samples of one task. Where a frozen backbone's features have been computed in advance, `x` holds those."""

    x: Tensor
    y: Tensor
    task: int


def evaluation_batches(tests: dict[int, Samples], size: int, processes: Processes) -> Iterator[EvaluationBatch]:
    """This process's share of these tasks' samples."""
    device = processes.root_device
    for task, (x, y) in tests.items():
        share = share_of(processes, len(y))
        for inputs, labels in zip(in_batches(x, size, share), in_batches(y, size, share), strict=True):
            yield EvaluationBatch(send(inputs, device), send(labels, device), task)


@dataclass
class Evaluation:
    method: Method
    tests: dict[int, Samples]
    readouts: list[str]
    further: Sequence[FurtherMetric] = ()
    are_features: bool = False
    _batches: list[tuple[str, int, Tensors]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.further = [metric for metric in self.further if metric.name != "top5"]  # `add` measures top-5 itself.

    @torch.no_grad()
    def add(self, batch: EvaluationBatch) -> Tensor:
        """Scores one batch with every readout, and returns the head's mean cross-entropy on it."""
        x, y, task = batch
        network = self.method.network
        # Mixed precision is for training alone.
        with torch.autocast(x.device.type, enabled=False):
            logits, *by_readout = self.method.scores(x, task, self.readouts, self.are_features)
        losses = cross_entropy(network.mask(logits, task), y, reduction="none")
        for name, scores in zip(self.readouts, by_readout, strict=True):
            # A readout's -inf becomes finite, so that it still beats the outputs that the sample may not use.
            usable = network.mask(scores.nan_to_num(), task)
            guesses = usable.argmax(1)
            values = {
                "label": y,
                "guess": guesses,
                "loss": losses,
                "is_nan": network.mask(scores, task).isnan().any(1),
                MATRIX: guesses == y,
                TASK_IL_MATRIX: usable.where(network.owns[task], -torch.inf).argmax(1) == y,
                TOP5_MATRIX: is_in_top5(usable, y),
            }
            if self.further:
                values["scores"] = usable.cpu()
            self._batches.append((name, task, values))
        return losses.mean()

    def answers(self, processes: Processes) -> list[Answers]:
        """Joins the batches of all processes, and returns each readout's results."""
        mine = [(name, task, placed(values, CPU)) for name, task, values in self._batches]
        batches = defaultdict(list)
        for name, task, values in chain(*gather(processes, mine)):
            batches[name, task].append(values)
        answers: dict[str, Answers] = {name: {} for name in self.readouts}
        for (name, task), parts in batches.items():
            size = len(self.tests[task].y)  # Any further samples are repeats, by processes with no share.
            whole = answers[name][task] = {key: torch.cat([part[key] for part in parts])[:size] for key in parts[0]}
            if whole["is_nan"].any():
                raise DivergedError(f"the readout {name} gave NaN as a score: training may have diverged")
        return list(answers.values())

    def rows(self, answers: Answers, tasks: int, learned: int) -> dict[str, list[float]]:
        """Returns each matrix's new row, which has a value for each of `tasks` tasks.

        A metric over all samples so far covers only the first `learned` tasks.
        """
        rows = {name: means(answers, name, tasks) for name in (MATRIX, TASK_IL_MATRIX, TOP5_MATRIX)}
        for metric in self.further:
            row = rows[f"matrix_{metric.name}"] = [_value(metric, answers, [task]) for task in range(tasks)]
            whole = _value(metric, answers, range(learned)) if self.method.network.shared_head else sum(row) / tasks
            rows[f"matrix_{metric.name}_so_far"] = [math.nan] * (learned - 1) + [whole]
        return rows


def means(answers: Answers, key: str, tasks: int) -> list[float]:
    return [float(answers[task][key].double().mean()) if task in answers else math.nan for task in range(tasks)]


def _value(metric: FurtherMetric, answers: Answers, tasks: Sequence[int]) -> float:
    if not answers.keys() >= set(tasks):
        return math.nan
    scores, labels = (torch.cat([answers[task][key] for task in tasks]) for key in ("scores", "label"))
    return metric.of(scores.double().softmax(1), labels)
