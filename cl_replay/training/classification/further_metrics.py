"""The metrics that `model.metrics` can name, as functions of class probabilities and labels."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from more_itertools import all_unique
from torch import Tensor
from torchmetrics import Metric, classification
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score, multiclass_recall

from cl_replay.errors import UsageError, require, require_choice
from cl_replay.settings.description import import_object

Formula = Callable[[Tensor, Tensor], Any]


def is_in_top5(scores: Tensor, labels: Tensor) -> Tensor:
    """Whether each sample's label has one of its five highest scores. Ties go to the first, as in `argmax`."""
    return (scores.argsort(dim=1, descending=True, stable=True)[:, :5] == labels[:, None]).any(1)


def _mean_over_classes(by_class: Callable[..., Tensor], fewest: int, scores: Tensor, labels: Tensor) -> Tensor:
    """Averages a metric over the classes that have samples, so that an absent class does not count as 0.

    The result is NaN if fewer than `fewest` classes have samples.
    """
    present = labels.unique()
    if len(present) < fewest:
        return torch.tensor(torch.nan)
    return by_class(scores, labels, scores.shape[1], average="none", validate_args=False)[present].double().mean()


FORMULAS: dict[str, Formula] = {
    "top5": lambda scores, labels: is_in_top5(scores, labels).double().mean(),
    "macro_f1": partial(_mean_over_classes, multiclass_f1_score, 1),
    "balanced_accuracy": partial(_mean_over_classes, multiclass_recall, 1),
    "auroc": partial(_mean_over_classes, multiclass_auroc, 2),
}


@dataclass
class FurtherMetric:
    name: str
    formula: Formula
    higher_is_better: bool = True

    @classmethod
    def parse(cls, given: Any) -> "FurtherMetric":
        """Accepts one of our names, or a torchmetrics metric as a class, a class's name or path, or an object."""
        arguments = {}
        if isinstance(given, Mapping):
            is_plain = "class_path" in given and given.keys() <= {"class_path", "init_args"}
            require(is_plain, f"model.metrics: a class is given by class_path and init_args, not by {dict(given)}")
            given, arguments = given["class_path"], dict(given.get("init_args") or {})
        if isinstance(given, str):
            if {".", ":"} & set(given):
                given = import_object("model.metrics", given)
            elif given in classification.__all__:
                given = getattr(classification, given)
            else:
                require_choice("model.metrics", given, FORMULAS)
                require(not arguments, f"model.metrics: {given} takes no arguments")
                return cls(given, FORMULAS[given])
        kind = given if isinstance(given, type) else type(given)
        require(issubclass(kind, Metric), f"model.metrics: {given!r} is not a torchmetrics class")
        name = kind.__name__
        require(
            not name.startswith(("Binary", "Multilabel")),
            f"model.metrics: {name} cannot take a probability for each class: use its Multiclass form",
        )
        is_higher: Any = _build(given, arguments, 2).higher_is_better
        require(is_higher is not None, f"model.metrics: {name} must set higher_is_better")
        return cls(name, partial(_compute, given, arguments), is_higher)

    def of(self, probabilities: Tensor, labels: Tensor) -> float:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No (positive|negative) samples")  # Of an absent class.
                value = self.formula(probabilities, labels)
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
    metrics = list(map(FurtherMetric.parse, given or ()))
    names = [metric.name for metric in metrics]
    require(all_unique(names), f"model.metrics has a name twice: {', '.join(names)}")
    return metrics


def _build(given: Any, arguments: dict[str, Any], classes: int) -> Metric:
    if isinstance(given, Metric):
        return given.clone()
    takes = {*inspect.signature(given.__init__).parameters, *inspect.signature(given).parameters}
    ours = {"task": "multiclass", "num_classes": max(classes, arguments.get("top_k", 0))}
    try:
        return given(**{key: value for key, value in ours.items() if key in takes} | arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.metrics: {given.__name__}: {error}") from error


def _compute(given: Any, arguments: dict[str, Any], probabilities: Tensor, labels: Tensor) -> Any:
    metric = _build(given, arguments, probabilities.shape[1])
    metric.reset()
    metric.sync_on_compute = metric._to_sync = False  # Each process is given all samples.
    metric.update(probabilities, labels)
    return metric.compute()
