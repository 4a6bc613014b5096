"""Ridge regression from sums, as in "RanPAC: Random Projections and Pre-trained Models for Continual Learning"."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from cl_replay.errors import require
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.readouts.balanced_sums import Balancer, balanced
from cl_replay.replay.readouts.sums import FromSums, add, new_counts, new_samples


class Ridge(FromSums):
    """Least squares onto one-hot classes, with an intercept.

    Args:
        strength: Of the penalty. By default the best by generalised cross-validation on the training samples,
            times the weight of the heaviest one.
        random_features: Fit to this many ReLU units with fixed random weights, in place of the features.
        class_weight: With `auto`, each class weighs the same however few its samples, and all are taken to have the
            same spread. `balanced` gives each its own spread, as scikit-learn does.
            With None, each sample weighs the same.
    """

    def __init__(
        self,
        strength: float | None = None,
        random_features: int = 0,
        class_weight: Literal["auto", "balanced"] | None = "auto",
    ) -> None:
        require(
            strength is None or 0 < strength < math.inf,
            f"readout.strength must be finite and above 0, not {strength}",
        )
        require(0 <= random_features <= 20_000, f"random_features runs from 0 to 20,000, not {random_features}")
        self.strength, self.random_features, self.class_weight = strength, random_features, class_weight

    def before_task(self, view: View) -> Tensors:
        balancer = None
        for features, members in new_samples(view):
            if self.random_features and "projection" not in view.state:
                random = torch.randn(features.shape[1], self.random_features, generator=view.generator)
                view.state["projection"] = random.to(features.device) / features.shape[1] ** 0.5
            x = _expanded(features, view.state)
            balancer = balancer or Balancer(
                view.state, new_counts(view, members), x.shape[1], self.class_weight == "balanced"
            )
            balancer.add(x, members)
            for name, value in (("xx", x.T @ x), ("xy", x.T @ members), ("x", x.sum(0)), ("y", members.sum(0))):
                add(view.state, name, value)
        return {}

    def fit(self, view: View) -> Tensors:
        weigh: Any = {"auto": _with_equal_classes, "balanced": balanced, None: dict}[self.class_weight]
        sums, count = weigh(view.state), view.state["y"].sum()
        mean, shares = sums["x"] / count, sums["y"] / count
        spectrum, axes = torch.linalg.eigh(sums["xx"] - count * mean.outer(mean))
        spectrum, targets = spectrum.clamp_min(0), axes.T @ (sums["xy"] - count * mean.outer(shares))
        # Cross-validation from sums takes a heavy sample for many, and so would overfit the small classes.
        heaviest = float((sums["y"] / view.state["y"].clamp_min(1)).max())
        strength = self.strength or heaviest * _best_strength(spectrum, targets, count, shares)
        view.log("ridge_strength", strength)
        weights = axes @ (targets / (spectrum + strength)[:, None])
        fitted = {"weights": weights.float(), "mean": mean.float(), "shares": shares.float()}
        fitted["strength"] = torch.tensor(strength, dtype=torch.float64)
        return fitted | ({"projection": view.state["projection"]} if self.random_features else {})

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return (_expanded(features.float(), fitted) - fitted["mean"]) @ fitted["weights"] + fitted["shares"]


def _with_equal_classes(sums: Tensors) -> Tensors:
    """The sums as if each class's mean stood for equally many samples. The scatter around the means stays."""
    counts = sums["y"]
    means, equal = sums["xy"] / counts.clamp_min(1), (counts > 0) * counts.sum() / counts.count_nonzero()
    xx = sums["xx"] + (means * (equal - counts)) @ means.T
    return {"xx": xx, "xy": means * equal, "x": means @ equal, "y": equal}


def _expanded(features: Tensor, held: Tensors) -> Tensor:
    return (
        (features @ held["projection"].to(features.device).to(features.dtype)).relu()
        if "projection" in held
        else features
    )


def _best_strength(spectrum: Tensor, targets: Tensor, count: Tensor, shares: Tensor) -> float:
    strengths = spectrum.mean().clamp_min(1e-30) * torch.logspace(-4, 2, 25).to(spectrum)[:, None]
    explained = (targets.square().sum(1) * (spectrum + 2 * strengths) / (spectrum + strengths) ** 2).sum(1)
    freedom = count - 1 - (spectrum / (spectrum + strengths)).sum(1)
    errors = (count * (1 - shares.square().sum()) - explained) / freedom**2
    return float(strengths[errors.nan_to_num(torch.inf).argmin()])
