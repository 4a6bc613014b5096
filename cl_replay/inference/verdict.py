"""Checkpoints on the same labelled rows: each metric with a paired interval, and the rows that turned wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from cl_replay.common.files import printable
from cl_replay.data.readers.reading import listed
from cl_replay.errors import require, require_choice
from cl_replay.inference.prediction import Table
from cl_replay.results.metric_table import Metric, metrics_for
from cl_replay.training.classification.further_metrics import FurtherMetric
from cl_replay.training.results import text_table

RESAMPLES = 1000
MOST_CLASSES = 10


@dataclass
class Change:
    """`low` and `high` bound the 95% interval of `new - old`."""

    metric: Metric
    new: float
    old: float
    low: float = math.nan
    high: float = math.nan

    def cells(self) -> list[str]:
        shown = self.metric.format
        interval = f"[{shown(self.low, '+')}, {shown(self.high, '+')}]"
        return [self.metric.label, shown(self.old), shown(self.new), shown(self.new - self.old, "+"), interval]


class Answers:
    """One model's. Its `scores` have a column for each of its `classes`, and `numbers` covers all models'."""

    def __init__(self, classes: list[str], scores: Tensor, labels: list[str], numbers: dict[str, int]) -> None:
        require(not scores.isnan().any(), "a model gives NaN as a score")
        self.guesses = [classes[best] for best in scores.argmax(1).tolist()]
        self.is_right = np.array(self.guesses) == labels
        right = Counter(compress(labels, self.is_right))
        self.recalls = {name: 100 * right[name] / size for name, size in Counter(labels).items()}
        zeros = torch.zeros(len(labels), len(numbers), dtype=torch.float64)  # For the classes that it lacks.
        columns = torch.tensor([numbers[name] for name in classes])
        self.probabilities = zeros.index_add_(1, columns, scores.double().nan_to_num().softmax(1))


class Verdict:
    """`answers` has each model's class names and scores: the new one's, and then any old one's."""

    def __init__(
        self, labels: list[str], answers: Sequence[tuple[list[str], Tensor]], further: Sequence[FurtherMetric]
    ) -> None:
        names = dict.fromkeys([name for classes, _ in answers for name in classes] + labels)
        numbers = {name: number for number, name in enumerate(names)}
        self.labels, self.sizes = labels, Counter(labels)
        self._targets = torch.tensor([numbers[name] for name in labels])
        models = [Answers(*each, labels, numbers) for each in answers]
        self.new, self.old, self.is_pair = models[0], models[-1], len(models) > 1
        self.broken = np.flatnonzero(self.old.is_right & ~self.new.is_right).tolist()
        """The rows that were right and are now wrong."""
        known = {each.key: each for each in metrics_for("accuracy", {x.name: x.higher_is_better for x in further})}
        self.changes = [self._accuracy(known["acc"]), *(self._further(known[each.name], each) for each in further)]

    def failures(self, max_loss: float | dict[str, float]) -> list[str]:
        found = []
        for change in self.changes:
            metric = change.metric
            if (limit := max_loss.get(metric.key) if isinstance(max_loss, dict) else max_loss) is None:
                continue
            loss = metric.unit * metric.sign * (change.old - change.new)
            if math.isnan(loss):
                found.append(f"{metric.label} is undefined on these rows")
            elif loss > limit + 1e-9:
                found.append(f"{metric.label} is worse by {loss:.4g}, and {limit:g} is allowed")
        return found

    def text(self) -> str:
        lines = [f"On {len(self.labels):,} rows, in percent:"]
        lines += self._comparison() if self.is_pair else self._measurement()
        if missed := self.sizes.keys() - self.new.guesses:
            by_whom = " by the new model" if self.is_pair else ""
            lines.append(printable(f"Never predicted{by_whom}: {listed(sorted(missed))}"))
        return "\n".join(lines)

    def broken_rows(self, names: Table) -> Table:
        """`names` are the columns that tell the rows apart."""
        classes = {"label": self.labels, "old prediction": self.old.guesses, "new prediction": self.new.guesses}
        table = {"sample": range(len(self.labels)), **names, **classes}
        return {heading: [values[row] for row in self.broken] for heading, values in table.items()}

    def _measurement(self) -> Iterator[str]:
        yield text_table([each.metric.label, each.metric.format(each.new)] for each in self.changes)
        lowest_first = sorted(self.new.recalls.items(), key=itemgetter(1))
        yield from self._by_class(["recall"], {name: [f"{recall:.2f}"] for name, recall in lowest_first})

    def _comparison(self) -> Iterator[str]:
        yield text_table([["", "old", "new", "change", "95% interval"], *map(Change.cells, self.changes)])
        mended = (self.new.is_right & ~self.old.is_right).sum()
        yield f"{len(self.broken):,} rows were right and are now wrong; {mended:,} were wrong and are now right."
        cells = {
            name: [f"{count:,}", f"{self.old.recalls[name]:.2f}", f"{self.new.recalls[name]:.2f}"]
            for name, count in Counter(self.labels[row] for row in self.broken).most_common()
        }
        yield from self._by_class(["now wrong", "old recall", "new recall"], cells)

    def _by_class(self, headings: list[str], cells: dict[str, list[str]]) -> Iterator[str]:
        """A table of the first classes, if there are any."""
        if rows := [[printable(listed([name])), f"{self.sizes[name]:,}", *row] for name, row in cells.items()]:
            yield text_table([["class", "rows", *headings], *rows[:MOST_CLASSES]])
        if len(rows) > MOST_CLASSES:
            yield f"and {len(rows) - MOST_CLASSES:,} more classes"

    def _accuracy(self, metric: Metric) -> Change:
        """With the paired t interval."""
        new, old, count = self.new.is_right, self.old.is_right, len(self.labels)
        gains = new.astype(float) - old
        margin = stdtrit(count - 1, 0.975) * gains.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
        return Change(metric, new.mean(), old.mean(), gains.mean() - margin, gains.mean() + margin)

    def _further(self, metric: Metric, further: FurtherMetric) -> Change:
        """With the percentile interval of a bootstrap that draws the same rows for both models."""

        def values(rows: Any) -> list[float]:
            return [further.of(model.probabilities[rows], self._targets[rows]) for model in (self.new, self.old)]

        new, old = values(slice(None))
        if not self.is_pair or math.isnan(new - old):
            return Change(metric, new, old)
        rng, count = np.random.default_rng(0), len(self.labels)
        resampled = (values(rng.integers(0, count, count)) for _ in range(RESAMPLES))
        gains = [of_new - of_old for of_new, of_old in resampled]
        return Change(metric, new, old, *np.nanpercentile(gains, [2.5, 97.5]))


def check_max_loss(max_loss: float | dict[str, float], further: Sequence[FurtherMetric]) -> None:
    limits = max_loss if isinstance(max_loss, dict) else {"acc": max_loss}
    require(limits, "--max_loss names no metric")
    for key, limit in limits.items():
        require_choice("--max_loss", key, ["acc", *(each.name for each in further)])
        require(math.isfinite(limit), f"--max_loss must be a finite number, not {limit}")
