"""How alike a new task and the old ones are. A higher score always means more alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl_replay.errors import UsageError, require_tasks
from cl_replay.settings.description import Configurable


class GroundTruth(NamedTuple):
    """What an oracle knows of linear tasks, future ones included."""

    norms: np.ndarray
    gaps: np.ndarray
    dim: int
    noise: float

    @classmethod
    def of(cls, vectors: np.ndarray, dim: int, noise: float) -> "GroundTruth":
        """The squared norms of the true vectors, and the squared distances between them."""
        gaps = np.stack([np.square(vectors - vector).sum(1) for vector in vectors])
        return cls(np.square(vectors).sum(1), gaps, dim, noise)


class Probe:
    """Measures the network with its current weights, for similarity measures and buffers.

    Each method takes a task's number. It uses all samples of the new task, and the kept samples of an old one. An
    engine overrides the methods that it can serve, and the others raise `UsageError`.

    Args:
        remedy: The advice with which such an error ends.
    """

    remedy = "choose another similarity"
    held_out: Mapping[int, Tensor] = {}
    """For each task of which a part holds samples out of training, a bool for each sample."""

    def __init__(self, remedy: str = remedy) -> None:
        self.remedy = remedy

    def gradient(self, task: int) -> Tensor:
        """Returns the gradient of a task's summed loss over the parameters that all tasks share, as one vector.

        Args:
            task: The task whose samples are measured.
        """
        raise UsageError(f"there are no gradients to compare: {self.remedy}")

    def features(self, task: int) -> Tensor:
        """Returns the backbone's features, with a row for each sample.

        Args:
            task: The task whose samples are measured.
        """
        raise UsageError(f"there are no features to compare: {self.remedy}")

    def losses(self, task: int) -> Tensor:
        """Returns the loss of each sample.

        Args:
            task: The task whose samples are measured.
        """
        raise UsageError(f"there are no losses to compare: {self.remedy}")

    def textures(self, task: int) -> Tensor:
        """Returns, for each sample and each filter of the first convolution, the standard deviation of its
        response.

        Args:
            task: The task whose samples are measured.
        """
        raise UsageError(f"there are no textures to compare: {self.remedy}")

    def sample_bytes(self) -> int:
        """Returns the size of one kept sample in bytes, including the columns that the method records for it."""
        raise UsageError("only a Classifier knows the size of a sample")

    def has_textures(self, task: int) -> bool:
        return False

    def fitted_head(self) -> AbstractContextManager[None]:
        """A context in which the new task's head is fitted to the present features."""
        raise UsageError("fit_new_head needs a Classifier, whose heads we know: turn it off")

    def ground_truth(self) -> GroundTruth:
        raise UsageError("this strategy or similarity needs true vectors, which only linear tasks have")


class Similarity(Configurable, ABC):
    """The base class of measures of how alike two tasks are. Define `scores`."""

    default_threshold = 0.0
    """Below this score a task is dissimilar, unless the strategy sets its own threshold."""
    needs_gradient = False
    """Set this if the measure calls `Probe.gradient`. A run with a frozen backbone is then refused before it
    trains.
    """

    @abstractmethod
    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        """Returns one score for each task in `old`. A higher score means more like the new task.

        Args:
            probe: Measures the network on a task's samples.
            new: The new task's number.
            old: The numbers of the old tasks to score.
        """

    def check(self, num_tasks: int) -> None:
        """Raises `UsageError` before training if the measure's settings do not fit the stream.

        Args:
            num_tasks: The number of tasks in the stream.
        """


class GradientCosine(Similarity):
    """Scores an old task by the cosine between its loss gradient and that of the new task.

    Args:
        fit_new_head: Whether to replace the new task's random head with a logistic regression during the
            measurement. Training starts from the random head either way.
    """

    needs_gradient = True

    def __init__(self, fit_new_head: bool = False) -> None:
        self.fit_new_head = fit_new_head

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        with probe.fitted_head() if self.fit_new_head else nullcontext():
            gradient = probe.gradient(new).double()
            # The default epsilon would shrink the cosine of a well-fitted memory's tiny gradient toward 0.
            return [
                float(torch.cosine_similarity(gradient, probe.gradient(task).double(), dim=0, eps=1e-100))
                for task in old
            ]


class TextureDistance(Similarity):
    """Scores an old task by how similarly its images and the new ones excite the first convolution's filters.

    The score is minus the squared Fréchet distance between the two tasks' `Probe.textures`, divided by their mean
    variance and averaged over the filters. It detects blur, noise and changes of contrast, and ignores labels.
    """

    default_threshold = -0.3

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        gaps = _frechet_terms(probe.textures, new, old)
        return [-float((distance / variance.clamp_min(1e-100)).mean()) for distance, variance in gaps]


class FeatureDistance(Similarity):
    """Scores an old task by how close its features are to those of the new task. It needs no head.

    A Gaussian with a diagonal covariance is fitted to each task's features. The score is minus the squared Fréchet
    distance between the two, divided by their mean total variance.
    """

    default_threshold = -0.5

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        gaps = _frechet_terms(probe.features, new, old)
        return [-float(distance.sum() / variance.sum().clamp_min(1e-100)) for distance, variance in gaps]


class Confidence(Similarity):
    """Scores an old task by the mean probability that the network gives to the right class on its kept samples.

    If a part holds some of those samples out of training, only the held-out ones are used.
    """

    default_threshold = 0.5

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        chances = {task: probe.losses(task).neg().exp() for task in old}
        return [float(x[probe.held_out.get(task, slice(None))].mean()) for task, x in chances.items()]


class TrueGap(Similarity):
    """Scores an old linear task by minus the squared distance between its true vector and the new task's."""

    default_threshold = -0.5

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        # Rounded, so that gaps which are equal by construction tie, and a gap at the threshold is not below it.
        return (-probe.ground_truth().gaps[new, list(old)].round(12)).tolist()


class GivenDissimilar(Similarity):
    """Scores the listed tasks -1 and all others 1.

    Args:
        tasks: The old tasks that count as dissimilar to any new one.
    """

    def __init__(self, tasks: Sequence[int]) -> None:
        self.tasks = tuple(tasks)

    def scores(self, probe: Probe, new: int, old: Sequence[int]) -> list[float]:
        return [-1.0 if task in self.tasks else 1.0 for task in old]

    def check(self, num_tasks: int) -> None:
        require_tasks("similarity.tasks", self.tasks, num_tasks)


def _frechet_terms(rows: Callable[[int], Tensor], new: int, old: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each old task, by column: the squared distance between two fitted Gaussians, and their mean variance."""
    (new_std, new_mean), *others = (torch.std_mean(rows(t).double(), dim=0, correction=0) for t in (new, *old))
    for std, mean in others:
        yield (mean - new_mean).square() + (std - new_std).square(), (std.square() + new_std.square()) / 2
