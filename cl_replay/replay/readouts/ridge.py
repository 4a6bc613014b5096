"""Ridge regression from sums, as in "RanPAC: Random Projections and Pre-trained Models for Continual Learning"."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from cl_replay.errors import UsageError
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.readouts import balanced_sums
from cl_replay.replay.readouts.sums import FromSums, add, new_counts, new_samples
from cl_replay.replay.readouts.temperature import LEVERAGE
from cl_replay.settings.type_checks import Range


class Ridge(FromSums):
    """Predicts by ridge regression from the features to one-hot classes, with an intercept.

    It keeps running sums, so it needs no buffer, but it needs a frozen backbone.

    Args:
        strength: The weight of the ridge penalty. By default it is chosen by generalised cross-validation on the
            training samples, and multiplied by the samples' mean squared weight.
        random_features: If above 0, the features first pass through this many ReLU units with fixed random weights.
        class_weight: With `auto`, every class weighs the same however few samples it has, and all classes are
            assumed to have the same spread. `balanced` also gives each class its own spread, as scikit-learn does.
            With None, every sample weighs the same.

    Example:
        ```python
        from cl_replay.replay import Ridge
        from cl_replay.training import Classifier

        model = Classifier(freeze_backbone=True, readout=Ridge(random_features=2000))
        ```
    """

    def __init__(
        self,
        strength: Annotated[float | None, Range(above=0)] = None,
        random_features: Annotated[int, Range(at_least=0, at_most=20_000)] = 0,
        class_weight: Literal["auto", "balanced"] | None = "auto",
    ) -> None:
        self.strength, self.random_features, self.class_weight = strength, random_features, class_weight

    def before_task(self, view: View) -> Tensors:
        state = view.state
        for number, (features, members) in enumerate(new_samples(view)):
            if self.random_features and "projection" not in state:
                random = torch.randn(features.shape[1], self.random_features, generator=view.generator)
                state["projection"] = random.to(features.device) / features.shape[1] ** 0.5
            x = _expanded(features, state)
            if number == 0:
                balanced_sums.count_task(
                    state, new_counts(view, members), x.shape[1], self.class_weight == "balanced"
                )
            balanced_sums.add_samples(state, x, members)
            add(state, "xx", x.T @ x)
            add(state, "xy", x.T @ members)
            add(state, "x", x.sum(0))
        return {}

    def fit(self, view: View) -> Tensors:
        state, counts = view.state, view.state["y"]
        total, class_means = counts.sum(), state["xy"] / counts.clamp_min(1)
        # Each class is weighted as if it had `sizes` samples. Unless the weighting is `balanced`, the samples that
        # this adds or removes are taken to lie at the class's mean.
        sizes = (counts > 0) * total / counts.count_nonzero() if self.class_weight else counts
        gained = class_means * (sizes - counts)
        if self.class_weight != "balanced":
            products = state["xx"] + gained @ class_means.T
        elif (by_class := balanced_sums.mean_products(state)) is not None:
            products = sizes.max() * by_class
        else:
            raise UsageError(balanced_sums.LOST)
        mean, shares = (state["x"] + gained.sum(1)) / total, sizes / total
        spectrum, axes = torch.linalg.eigh(products - total * mean.outer(mean))
        spectrum, targets = spectrum.clamp_min(0), axes.T @ ((class_means - mean[:, None]) * sizes)
        # Cross-validation from sums mistakes one heavily weighted sample for many, and so picks too weak a penalty.
        # The fit's real variance is larger by the mean squared weight.
        inflation = float((sizes.square() / counts.clamp_min(1)).sum() / total)
        strength = self.strength or inflation * _best_strength(spectrum, targets, total, shares)
        view.log("ridge_strength", strength)
        weights = axes @ (targets / (spectrum + strength)[:, None])
        fitted = {"weights": weights.float(), "mean": mean.float(), "shares": shares.float()}
        fitted["strength"] = torch.tensor(strength, dtype=torch.float64)
        fitted[LEVERAGE] = ((spectrum / (spectrum + strength)).sum() / total).float()
        return fitted | ({"projection": state["projection"]} if self.random_features else {})

    def scores(self, features: Tensor, logits: Tensor, fitted: Tensors) -> Tensor:
        return (_expanded(features.float(), fitted) - fitted["mean"]) @ fitted["weights"] + fitted["shares"]


def _expanded(features: Tensor, held: Tensors) -> Tensor:
    if "projection" not in held:
        return features
    return (features @ held["projection"].to(features.device).to(features.dtype)).relu()


def _best_strength(spectrum: Tensor, targets: Tensor, count: Tensor, shares: Tensor) -> float:
    """Returns the one of 25 candidate strengths with the lowest generalised cross-validation error."""
    strengths = spectrum.mean().clamp_min(1e-30) * torch.logspace(-4, 2, 25).to(spectrum)[:, None]
    explained = (targets.square().sum(1) * (spectrum + 2 * strengths) / (spectrum + strengths) ** 2).sum(1)
    freedom = count - 1 - (spectrum / (spectrum + strengths)).sum(1)
    errors = (count * (1 - shares.square().sum()) - explained) / freedom**2
    return float(strengths[errors.nan_to_num(torch.inf).argmin()])
