"""What `model.metrics` asks for, as torchmetrics metrics that take class probabilities."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.results.metric_table import NAMED_METRICS
from cl_replay.settings.description import import_object


class MacroAverage(Metric):
    """The mean over the classes that have samples. An absent class has no recall, so it must not count as 0."""

    has_samples: Tensor
    higher_is_better = True

    def __init__(self, by_class: Metric, classes: int, fewest: int = 1) -> None:
        super().__init__()
        self.by_class, self.fewest = by_class, fewest
        self.add_state("has_samples", torch.zeros(classes, dtype=torch.bool))

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        self.has_samples[labels] = True
        self.by_class.update(probabilities, labels)

    def compute(self) -> Tensor:
        is_defined = self.has_samples.sum() >= self.fewest
        return self.by_class.compute()[self.has_samples].double().mean() if is_defined else torch.tensor(torch.nan)


BY_CLASS = {
    "macro_f1": classification.MulticlassF1Score,
    "balanced_accuracy": classification.MulticlassRecall,
    "auroc": classification.MulticlassAUROC,
}


@dataclass
class FurtherMetric:
    name: str
    given: Any
    """One of our names, a torchmetrics class, or an object of one."""
    arguments: dict[str, Any]

    @classmethod
    def parse(cls, given: Any) -> "FurtherMetric":
        arguments = {}
        if isinstance(given, Mapping):
            is_plain = "class_path" in given and given.keys() <= {"class_path", "init_args"}
            require(is_plain, f"model.metrics: a class is given by class_path and init_args, not by {dict(given)}")
            given, arguments = given["class_path"], dict(given.get("init_args") or {})
        if isinstance(given, str) and hasattr(classification, given) and given[0].isupper():
            given = getattr(classification, given)
        elif isinstance(given, str) and {".", ":"} & set(given):
            given = import_object("model.metrics", given)
        elif isinstance(given, str):
            require_choice("model.metrics", given, NAMED_METRICS)
            require(not arguments, f"model.metrics: {given} takes no arguments")
            return cls(given, given, {})
        kind = given if isinstance(given, type) else type(given)
        require(issubclass(kind, Metric), f"model.metrics: {given!r} is not a torchmetrics class")
        require(
            not kind.__name__.startswith(("Binary", "Multilabel")),
            f"model.metrics: {kind.__name__} cannot take a probability for each class: use its Multiclass form",
        )
        return cls(kind.__name__, given, arguments)

    @property
    def higher_is_better(self) -> bool:
        found = self.name in NAMED_METRICS or self.build(2).higher_is_better
        require(found is not None, f"model.metrics: {self.name} must set higher_is_better")
        return bool(found)

    def build(self, classes: int) -> Metric:
        if self.name in BY_CLASS:
            by_class = BY_CLASS[self.name](classes, average="none", validate_args=False, sync_on_compute=False)
            metric: Metric = MacroAverage(by_class, classes, fewest=2 if self.name == "auroc" else 1)
        elif isinstance(self.given, Metric):
            metric = self.given.clone()
            metric.reset()
        else:
            takes = {*inspect.signature(self.given.__init__).parameters, *inspect.signature(self.given).parameters}
            ours = {"task": "multiclass", "num_classes": max(classes, self.arguments.get("top_k", 0))}
            try:
                metric = self.given(**{key: x for key, x in ours.items() if key in takes} | self.arguments)
            except (TypeError, ValueError) as error:
                raise UsageError(f"model.metrics: {self.name}: {error}") from error
        metric.sync_on_compute = metric._to_sync = False  # Each process is given all samples.
        return metric

    def of(self, probabilities: Tensor, labels: Tensor) -> float:
        """NaN for no samples."""
        if not len(labels):
            return torch.nan
        if self.name == "top5":
            return float((places(probabilities, labels) < 5).double().mean())
        metric = self.build(probabilities.shape[1])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No (positive|negative) samples")  # Of an absent class.
                metric.update(probabilities, labels)
                value = metric.compute()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"model.metrics: {self.name} fails on {probabilities.shape[1]} classes: {error}"
            ) from error
        require(
            isinstance(value, Tensor) and value.numel() == 1, f"model.metrics: {self.name} must give one number"
        )
        return float(value)


def further_metrics(given: Sequence[Any] | None) -> list[FurtherMetric]:
    require(isinstance(given, list | tuple | None), f"model.metrics must be a list, such as '[{given}]'")
    metrics = [FurtherMetric.parse(each) for each in given or ()]
    names = [metric.name for metric in metrics]
    require(len(set(names)) == len(names), f"model.metrics has a name twice: {', '.join(names)}")
    return metrics


def places(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes are ahead of each sample's own. Of equal scores the first leads, as in argmax."""
    own = scores.gather(1, labels[:, None])
    is_earlier = torch.arange(scores.shape[1], device=labels.device) < labels[:, None]
    return ((scores > own) | ((scores == own) & is_earlier)).sum(1)
