"""Checkpoints on the same labelled rows: each metric with a paired interval, and the rows that turned wrong."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from cl_replay.common.files import printable
from cl_replay.data.readers.reading import listed
from cl_replay.errors import require, require_choice
from cl_replay.results.metric_table import Metric, metrics_for
from cl_replay.training.classification.further_metrics import FurtherMetric

RESAMPLES = 1000
MOST_CLASSES = 10
CLASS_COLUMNS = ("label", "old prediction", "new prediction")


@dataclass
class Change:
    """`low` and `high` bound the 95% interval of `new - old`."""

    metric: Metric
    new: float
    old: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def loss(self) -> float:
        """In the unit that is printed."""
        return self.metric.unit * self.metric.sign * (self.old - self.new)


class Verdict:
    """`answers` has each model's class names and scores: the new one's, and then any old one's."""

    def __init__(
        self, labels: list[str], answers: Sequence[tuple[list[str], Tensor]], further: Sequence[FurtherMetric]
    ) -> None:
        self.names = list(dict.fromkeys([*(name for names, _ in answers for name in names), *labels]))
        place = {name: number for number, name in enumerate(self.names)}
        self.labels = torch.tensor([place[name] for name in labels])
        self.probabilities, self.guesses = [], []
        for names, scores in answers:
            require(not scores.isnan().any(), "a model gives NaN as a score")
            columns = torch.tensor([place[name] for name in names])
            self.guesses.append(columns[scores.argmax(1)])
            whole = torch.zeros(len(labels), len(self.names), dtype=torch.float64)  # A class that it lacks has 0.
            self.probabilities.append(whole.index_add_(1, columns, scores.double().nan_to_num().softmax(1)))
        self.right = [guesses == self.labels for guesses in self.guesses]
        known = {each.key: each for each in metrics_for("accuracy", {x.name: x.higher_is_better for x in further})}
        self.changes = [self._accuracy(known["acc"]), *(self._further(known[each.name], each) for each in further)]

    @property
    def broken(self) -> list[int]:
        """The rows that were right and are now wrong."""
        return (self.right[1] & ~self.right[0]).nonzero().flatten().tolist()

    def failures(self, max_loss: float | dict[str, float]) -> list[str]:
        by_key = {change.metric.key: change for change in self.changes}
        found = []
        for key, limit in (max_loss if isinstance(max_loss, dict) else dict.fromkeys(by_key, max_loss)).items():
            change = by_key[key]
            if math.isnan(change.loss):
                found.append(f"{change.metric.label} is undefined on these rows")
            elif change.loss > limit + 1e-9:
                found.append(f"{change.metric.label} is worse by {change.loss:.4g}, and {limit:g} is allowed")
        return found

    def text(self) -> str:
        is_pair = len(self.right) > 1
        rows = [["", "old", "new", "change", "95% interval"] if is_pair else ["", ""]]
        for each in self.changes:
            shown = each.metric.format
            interval = f"[{shown(each.low, '+')}, {shown(each.high, '+')}]"
            paired = [shown(each.old), shown(each.new), shown(each.new - each.old, "+"), interval]
            rows.append([each.metric.label, *(paired if is_pair else [shown(each.new)])])
        lines = [f"On {len(self.labels):,} rows, in percent:", *_aligned(rows[0 if is_pair else 1 :])]
        if is_pair:
            mended = int((self.right[0] & ~self.right[1]).sum())
            lines.append(
                f"{len(self.broken):,} rows were right and are now wrong; {mended:,} were wrong and are now right."
            )
        lines += self._class_lines(is_pair)
        if missed := sorted(set(self.labels.tolist()) - set(self.guesses[0].tolist())):
            lines.append(
                f"Never predicted{' by the new model' * is_pair}: {listed(self.names[each] for each in missed)}"
            )
        return "\n".join(map(printable, lines))

    def broken_rows(self, names: dict[str, list[Any]]) -> list[dict[str, Any]]:
        """`names` are the columns that tell the rows apart."""
        classes = dict(zip(CLASS_COLUMNS, (self.labels, self.guesses[1], self.guesses[0]), strict=True))
        return [
            {"sample": row}
            | {key: own[row] for key, own in names.items()}
            | {key: self.names[own[row]] for key, own in classes.items()}
            for row in self.broken
        ]

    def _class_lines(self, is_pair: bool) -> list[str]:
        sizes, *right = (
            y.bincount(minlength=len(self.names)) for y in (self.labels, *(self.labels[own] for own in self.right))
        )
        recalls = [(100 * own / sizes.double()).tolist() for own in reversed(right)]
        broken = Counter(self.labels[self.broken].tolist()) if is_pair else None
        lowest = sorted(sizes.nonzero().flatten().tolist(), key=lambda label: recalls[0][label])
        order = lowest if broken is None else [label for label, _ in broken.most_common()]
        rows = [
            ["class", "rows", "now wrong", "old recall", "new recall"] if is_pair else ["class", "rows", "recall"]
        ]
        for label in order[:MOST_CLASSES]:
            counts = [int(sizes[label]), *([] if broken is None else [broken[label]])]
            rows.append(
                [
                    listed([self.names[label]]),
                    *(f"{n:,}" for n in counts),
                    *(f"{own[label]:.2f}" for own in recalls),
                ]
            )
        more = [f"and {len(order) - MOST_CLASSES:,} more classes"] * (len(order) > MOST_CLASSES)
        return [*_aligned(rows), *more] if order else []

    def _accuracy(self, metric: Metric) -> Change:
        """With the paired t interval."""
        new, *old = (own.double() for own in self.right)
        if not old:
            return Change(metric, float(new.mean()))
        count, gains = len(new), new - old[0]
        margin = float(stdtrit(count - 1, 0.975) * gains.std()) / math.sqrt(count) if count > 1 else math.nan
        return Change(
            metric, float(new.mean()), float(old[0].mean()), *(float(gains.mean()) + x for x in (-margin, margin))
        )

    def _further(self, metric: Metric, further: FurtherMetric) -> Change:
        """With the percentile interval of a bootstrap that draws the same rows for both models."""
        new, *old = (further.of(own, self.labels) for own in self.probabilities)
        if not old or math.isnan(new - old[0]):
            return Change(metric, new, *old)
        rng, count, gains = np.random.default_rng(0), len(self.labels), []
        for _ in range(RESAMPLES):
            rows = torch.from_numpy(rng.integers(0, count, count))
            first, second = (further.of(own[rows], self.labels[rows]) for own in self.probabilities)
            gains.append(first - second)
        low, high = np.nanpercentile(gains, [2.5, 97.5])
        return Change(metric, new, old[0], float(low), float(high))


def check_max_loss(max_loss: float | dict[str, float], further: Sequence[FurtherMetric]) -> None:
    require(max_loss != {}, "--max_loss names no metric")
    for key, limit in max_loss.items() if isinstance(max_loss, dict) else [("acc", max_loss)]:
        require_choice("--max_loss", key, ["acc", *(each.name for each in further)])
        require(math.isfinite(limit), f"--max_loss must be a finite number, not {limit}")


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [row[0].ljust(first) + "".join(map(str.rjust, row[1:], (width + 3 for width in widths))) for row in rows]
