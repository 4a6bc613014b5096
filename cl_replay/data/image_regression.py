"""Linear regression tasks that are made from real images."""

import os
from typing import Annotated, Any

import torch
from torch import Tensor

from cl_replay.common.limits import MAX_TASKS
from cl_replay.common.seeding import generator
from cl_replay.data.loading import load_source
from cl_replay.data.readers.named import known_name
from cl_replay.data.readers.reading import Reading
from cl_replay.data.regression_file import StoredTasks
from cl_replay.data.setting_types import Share, SourceSetting
from cl_replay.data.source import Source
from cl_replay.data.stream import fingerprint
from cl_replay.data.tasks import Samples
from cl_replay.errors import require, require_tasks
from cl_replay.models.pretrained import Pretrained
from cl_replay.settings.content import content_of
from cl_replay.settings.type_checks import PositiveInt, Range

MAX_VALUES = 2**29


class ImageRegression(StoredTasks):
    """A stream of regression tasks for a `Regressor`, made from a data set of labelled images.

    Every task has images of all classes. Half of the classes have the target +1, and the others have -1. In the
    `outliers` tasks, some classes have the opposite target, which makes those tasks unlike the rest.

    Args:
        source: The images and their classes, in any form that `TaskStream` takes as its `source`.
        num_tasks: The number of tasks. No two tasks share a training image.
        samples: The number of training images in each task.
        random_features: The number of random ReLU features to compute from each image. With None, the pixels or the
            backbone's features are used as they are.
        backbone: A frozen network whose features take the place of the pixels.
        outliers: The tasks in which some classes have the opposite target.
        flipped: How many classes have the opposite target in those tasks.
        test_samples: The greatest number of images to measure on. All tasks are measured on the same images.
        validation: The share of the training images to hold out and measure on, in place of the test images.
        seed: Chooses the images, the targets and the random features. By default it is the run's seed.

    Example:
        ```python
        from cl_replay.data import ImageRegression

        stream = ImageRegression("digits", num_tasks=3, samples=50, outliers=(1,), flipped=4)
        stream.setup()
        print(stream.sizes)  # [50, 50, 50]
        ```
    """

    def __init__(
        self,
        source: SourceSetting = "digits",
        num_tasks: Annotated[int, Range(above=0, at_most=MAX_TASKS)] = 5,
        samples: Annotated[int, Range(above=1)] = 100,
        random_features: Annotated[int | None, Range(above=0)] = 500,
        backbone: Pretrained | None = None,
        outliers: tuple[int, ...] = (1,),
        flipped: int = 0,
        test_samples: PositiveInt = 2000,
        validation: Share = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(validation, seed)
        require_tasks("data.outliers", outliers if flipped else (), num_tasks)
        require(outliers or not flipped, "data.flipped needs a task in data.outliers")
        self.source, self.num_tasks, self.samples = source, num_tasks, samples
        self.random_features, self.backbone = random_features, backbone
        self.outliers, self.flipped, self.test_samples = outliers, flipped, test_samples

    def content_id(self) -> str:
        if not hasattr(self, "_content"):
            self._identify()
        return self._content

    def _read(self) -> Source:
        return load_source(Reading(os.fspath(self.source) if isinstance(self.source, os.PathLike) else self.source))

    def _identify(self, source: Source | None = None) -> None:
        """Computes the source's checksums. A built-in data set never changes, so it is not downloaded for this."""
        form = self._content = ""
        if not known_name(str(self.source)):
            source = source or self._read()
            form, self._content = source.form, source.fingerprint
        self.source_form = " ".join([form, *content_of(self.backbone, "data.backbone").values()]).strip()

    def state_dict(self) -> dict[str, Any]:
        return {"form or backbone": self.source_form}

    def make_tasks(self) -> tuple[list[Samples], list[Samples]]:
        source = self._read()
        self._identify(source)
        self._warnings = source.summary.warnings
        classes, count = len(source.classes), self.num_tasks * self.samples
        require(0 <= self.flipped <= classes, f"data.flipped runs from 0 to {classes}, not {self.flipped}")
        x, labels = self._images(source, count)
        signs = torch.where(self._shuffled(classes, "targets") < classes // 2, 1.0, -1.0).double()
        opposite = torch.where(self._shuffled(classes, "flipped") < self.flipped, -signs, signs)
        self.fingerprint = fingerprint([x, labels, signs])  # Not of the features, which differ by rounding.
        features, train, test = self._features(x), [], []
        for task in range(self.num_tasks):
            y = (opposite if task in self.outliers else signs)[labels]
            rows = slice(task * self.samples, (task + 1) * self.samples)
            train.append(Samples(features[rows], y[rows]))
            test.append(Samples(features[count:], y[count:]))
        return train, test

    def _images(self, source: Source, count: int) -> Samples:
        """Returns `count` images to train on, followed by the images to measure on."""
        train, test = source.halves()
        order = self._shuffled(len(train.y), "samples")
        free = len(order) - round(self.validation * len(order))
        require(count <= free, f"the tasks need {count:,} training images, and {self.source} has {free:,} to give")
        test, rows = (train, order[free:]) if self.validation else (test, self._shuffled(len(test.y), "test"))
        require(len(rows), "data.validation holds out no image: raise it")
        return Samples.joined([train.take(order[:count]), test.take(rows[: self.test_samples])])

    @torch.no_grad()
    def _features(self, x: Tensor) -> Tensor:
        """Returns the images' features, centred and scaled by the first task alone.

        The scale gives the first task's features a mean square of 1, as the theory assumes.
        """
        if self.backbone is not None:
            require(x.dtype == torch.uint8, f"data.backbone needs images of bytes, not of {x.dtype}")
            network = self.backbone.build(x.shape[1:]).eval()
            x = torch.cat([network(batch / 255) for batch in x.split(64)])
        width = x[0].numel()
        values = max(len(x), width) * (self.random_features or min(len(x), width))
        require(values <= MAX_VALUES, f"these features take {values:,} numbers, and the limit is {MAX_VALUES:,}")
        features = x.flatten(1).double()
        features = features - features[: self.samples].mean(0)
        if self.random_features:
            rng = generator(self.seed, "features")
            weights = torch.randn(self.random_features, width, generator=rng, dtype=torch.float64)
            features = (features @ weights.T).relu()
        scale = features[: self.samples].square().mean().sqrt()
        require(scale > 0, "the first task's images are all the same")
        return features / scale

    def _shuffled(self, count: int, purpose: str) -> Tensor:
        return torch.randperm(count, generator=generator(self.seed, purpose))
