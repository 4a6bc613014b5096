"""Compares two models on the same labelled rows, and decides whether the new one may ship."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_replay.common.files import printable
from cl_replay.errors import listed, require, require_choice
from cl_replay.experiments.estimates import Estimate
from cl_replay.results.metric_table import metrics_for
from cl_replay.training.classification.further_metrics import FurtherMetric
from cl_replay.training.results import text_table

COMPARED = ("old", "new", "change", "low", "high")
"""The figures that are given for each metric. The last two bound the 95% interval of the change."""
MOST_CLASSES = 10
GROUPS = 20
"""The jackknife for a metric other than accuracy leaves out each of this many groups of rows in turn."""
FEWEST_ROWS = 10
EVIDENCE = 5
"""A class is lost if the old model got this many of its rows right, and the new model gets none."""


class Answers:
    """One model's predictions on the rows.

    Args:
        classes: The names of the model's classes.
        scores: Its scores, with a column for each of those classes.
        labels: Each row's true class.
        numbers: A number for every class of either model, which gives its column in `probabilities`.
    """

    def __init__(self, classes: list[str], scores: Tensor, labels: list[str], numbers: dict[str, int]) -> None:
        require(not scores.isnan().any(), "a model gives NaN as a score")
        self.classes, self.guesses = classes, [classes[best] for best in scores.argmax(1).tolist()]
        self.is_right = np.array(self.guesses) == labels
        self.right = Counter(compress(labels, self.is_right))
        self.recalls = {name: self.right[name] / size for name, size in Counter(labels).items()}
        zeros = torch.zeros(len(labels), len(numbers), dtype=torch.float64)  # For the classes that it lacks.
        columns = torch.tensor([numbers[name] for name in classes])
        self.probabilities = zeros.index_add_(1, columns, scores.double().nan_to_num().softmax(1))


class Verdict:
    """The metrics of one model, or of a new and an old one, on the same rows.

    Two models are compared on the rows of the old one's classes, so that new classes cannot hide a loss.

    Args:
        labels: Each row's true class.
        answers: The class names and the scores of the new model, followed by those of the old one if there is one.
        further: The metrics to compute besides accuracy.
    """

    def __init__(
        self, labels: list[str], answers: Sequence[tuple[list[str], Tensor]], further: Sequence[FurtherMetric]
    ) -> None:
        names = dict.fromkeys([name for classes, _ in answers for name in classes] + labels)
        numbers = {name: number for number, name in enumerate(names)}
        self.labels, self.sizes = labels, Counter(labels)
        self._targets = torch.tensor([numbers[name] for name in labels])
        models = [Answers(*each, labels, numbers) for each in answers]
        self.new, self.old, self.is_pair = models[0], models[-1], len(models) > 1
        self.new_classes = sorted(self.sizes.keys() - self.old.classes) if self.is_pair else []
        self.rows = np.flatnonzero(~np.isin(labels, self.new_classes))
        self.broken = np.flatnonzero(self.old.is_right & ~self.new.is_right).tolist()
        """The rows that were right and are now wrong."""
        asked = {each.name: each.higher_is_better for each in further}
        self.metrics = {each.key: each for each in metrics_for("accuracy", asked)}
        self.figures: dict[str, dict[str, float]] = {}
        """The figures of each metric, by its key. A single model has only the figure `new`."""
        if len(self.rows):
            self.figures = {"acc": self._accuracy()} | {each.name: self._further(each) for each in further}

    def failures(self, max_loss: float | dict[str, float], weights: Mapping[str, int]) -> Iterator[str]:
        """Yields a sentence for each reason why the new model may not ship.

        Args:
            max_loss: The loss that is allowed in every metric, or a limit for each metric to check.
            weights: For each class that the old model knew, its number of test samples in the old run.
        """
        if len(self.rows) < FEWEST_ROWS:
            yield f"only {len(self.rows)} rows are of the old model's classes, which is too few to tell"
            return
        limits = max_loss if isinstance(max_loss, dict) else dict.fromkeys(self.figures, max_loss)
        for key, limit in limits.items():
            metric = self.metrics[key]
            loss = -metric.unit * metric.sign * self.figures[key]["change"]
            if math.isnan(loss):
                yield f"{metric.label} is undefined on these rows"
            elif loss > limit + 1e-9:
                yield f"{metric.label} is worse by {loss:.4g}, and {limit:g} is allowed"
        limit, absent = limits.get("acc", max(limits.values())), sorted(weights.keys() - self.sizes)
        if absent and (share := 100 * sum(weights[name] for name in absent) / sum(weights.values())) > limit:
            yield f"no row is of {listed(absent)}, which could hide a loss of {share:.3g} points"
        lost = [name for name, count in self.old.right.items() if count >= EVIDENCE and not self.new.right[name]]
        if lost:
            yield f"the new model gets no row of {listed(lost)} right"

    def lines(self) -> Iterator[str]:
        """Yields the lines that `cl-replay test` prints."""
        cells = []
        for key, figures in self.figures.items():
            metric = self.metrics[key]
            cells.append([metric.label, *map(metric.format, figures.values())])
        if self.is_pair:
            yield f"On {len(self.rows):,} rows of the old model's classes, in percent, with the 95% interval:"
            yield text_table([["", *COMPARED], *cells])
            mended = (self.new.is_right & ~self.old.is_right)[self.rows].sum()
            yield f"{len(self.broken):,} rows were right and are now wrong; {mended:,} went the other way."
            worst = [name for name, _ in Counter(self.labels[row] for row in self.broken).most_common()]
            yield from self._recalls("class", worst, {"old recall": self.old, "new recall": self.new})
            yield from self._recalls("new class", self.new_classes, {"recall": self.new})
        else:
            yield f"On {len(self.rows):,} rows, in percent:"
            yield text_table(cells)
            yield from self._recalls(
                "class", sorted(self.sizes, key=self.new.recalls.__getitem__), {"recall": self.new}
            )

    def as_plain_data(self) -> dict[str, Any]:
        """Returns the figures for JSON. They are fractions, as in `results.json`, or None where undefined."""
        old = self.old.recalls if self.is_pair else {}
        return {
            "rows": len(self.rows),
            "metrics": {
                key: {name: None if math.isnan(x) else x for name, x in figures.items()}
                for key, figures in self.figures.items()
            },
            "new_classes": self.new_classes,
            "classes": {
                name: {"rows": size, "new": self.new.recalls[name], "old": old.get(name)}
                for name, size in self.sizes.items()
            },
        }

    def _recalls(self, heading: str, names: list[str], models: dict[str, Answers]) -> Iterator[str]:
        """Yields a table of the models' recalls on the first few of these classes, if there are any."""
        rows = [[heading, "rows", *models]]
        for name in names[:MOST_CLASSES]:
            recalls = (f"{100 * model.recalls[name]:.2f}" for model in models.values())
            rows.append([printable(listed([name])), f"{self.sizes[name]:,}", *recalls])
        if names:
            yield text_table(rows)
        if more := names[MOST_CLASSES:]:
            yield f"and {len(more):,} more classes"

    def _accuracy(self) -> dict[str, float]:
        """Returns the figures of accuracy, with the interval of the paired t-test."""
        new, old = self.new.is_right[self.rows], self.old.is_right[self.rows]
        return self._figures(new.mean(), old.mean(), Estimate.of((new.astype(float) - old).tolist()).margin)

    def _further(self, metric: FurtherMetric) -> dict[str, float]:
        """Returns another metric's figures. Its jackknife leaves out the same rows for both models."""

        def values(rows: Any) -> list[float]:
            return [metric.of(model.probabilities[rows], self._targets[rows]) for model in (self.new, self.old)]

        margin = math.nan
        if self.is_pair and len(self.rows) >= GROUPS:
            groups = np.random.default_rng(0).permutation(len(self.rows)) % GROUPS
            pairs = [values(self.rows[groups != group]) for group in range(GROUPS)]
            margin = (GROUPS - 1) * Estimate.of([new - old for new, old in pairs]).margin
        new, old = values(self.rows)
        return self._figures(new, old, margin)

    def _figures(self, new: float, old: float, margin: float) -> dict[str, float]:
        change = new - old
        compared = zip(COMPARED, (old, new, change, change - margin, change + margin), strict=True)
        return dict(compared) if self.is_pair else {"new": new}


def check_max_loss(max_loss: float | dict[str, float], further: Sequence[FurtherMetric]) -> None:
    """Refuses a limit that is not finite, or that names a metric which is not computed."""
    limits = max_loss if isinstance(max_loss, dict) else {"acc": max_loss}
    require(limits, "--max_loss names no metric")
    for key, limit in limits.items():
        require_choice("--max_loss", key, ["acc", *(each.name for each in further)])
        require(math.isfinite(limit), f"--max_loss must be a finite number, not {limit}")
