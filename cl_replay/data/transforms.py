"""Checks a user's transforms once, and applies them with seeded random draws."""

import inspect
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from cl_replay.common.devices import send
from cl_replay.data.batched_transforms import apply_batched, can_batch
from cl_replay.data.scales import Scale
from cl_replay.data.storage import is_lazy
from cl_replay.data.transform_settings import is_torchvisions, read_transforms, within
from cl_replay.errors import UsageError, require

SETTINGS = ("augment", "test_transform")
"""The settings of `TaskStream` that take transforms."""
TRIED_IMAGES = 8
RESCALING = {"ToTensor", "Normalize", "ConvertImageDtype"}
NEED_UNIT_RANGE = {
    *("ColorJitter", "RandomPhotometricDistort", "RandomInvert", "RandomPosterize", "RandomSolarize"),
    *("RandomAutocontrast", "RandomEqualize", "RandomAdjustSharpness", "GaussianNoise"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
}
"""These transforms assume that a float image runs from 0 to 1, and clip it to that range."""
OUR_JOB = "samples are scaled and standardised afterwards, as data.standardize or data.mean and data.std say"


class Transforms:
    """The transforms of one setting, which take an image as a tensor of channels x height x width."""

    def __init__(self, setting: Any, field: str) -> None:
        self.field = field
        self.steps, self.described = read_transforms(setting, field)
        self.is_batched = all(map(can_batch, self.steps))
        for step in within(self.steps):
            name = type(step).__name__
            require(name not in RESCALING, f"{field}: leave {name} out, since it changes the scale: {OUR_JOB}")

    def users_code(self) -> list[Any]:
        """Returns the functions and classes among the transforms that are not torchvision's."""
        steps = (getattr(step, "lambd", step) for step in within(self.steps))
        steps = (getattr(step, "func", step) for step in steps if not is_torchvisions(step))
        return [step if inspect.isroutine(step) else type(step) for step in steps]

    def on_batch(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Transforms a batch: all at once on its device if that is possible, and otherwise image by image."""
        if not len(x):
            return x
        if self.is_batched and (x.is_floating_point() or x.dtype == torch.uint8):
            return apply_batched(self.steps, x, rng)
        with isolated_draws():
            pairs = zip(x.cpu(), draw_seeds(len(x), rng), strict=True)
            return send(torch.stack([self.on_image(image, seed, x.shape[1:]) for image, seed in pairs]), x.device)

    def on_image(self, image: Tensor, seed: int, shape: Sequence[int] | None) -> Tensor:
        """Transforms one image, and refuses a result that does not have this `shape`.

        It seeds the global generators, so call it within `isolated_draws`.
        """
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        result: Any = image
        for step in self.steps:
            try:
                result = step(result)
            except Exception as error:
                raise UsageError(
                    f"{self.field}: {getattr(step, '__name__', type(step).__name__)} fails on a {image.dtype} "
                    f"tensor of shape {list(image.shape)}: {error}"
                ) from error
        result = pil_to_tensor(result) if hasattr(result, "getbands") else result
        if not isinstance(result, Tensor):
            raise UsageError(f"{self.field} must give one image as a tensor, not a {type(result).__name__}")
        if result.dtype != image.dtype:
            raise UsageError(f"{self.field} changes the dtype from {image.dtype} to {result.dtype}: {OUR_JOB}")
        if shape is not None and list(result.shape) != list(shape):
            raise UsageError(
                f"{self.field} gives an image of shape {list(result.shape)}, but the network is tested on "
                f"{list(shape)}: end with a crop or a resize to that shape"
            )
        return result.as_subclass(Tensor)

    def try_on(self, samples: Any, scale: Scale | None = None, is_random: bool = True) -> None:
        """Tries the transforms on a few samples, and refuses those that could not be repeated or change the scale.

        `scale` is that of the training set. It is checked only if the samples are not bytes.
        """
        rows, shape = torch.linspace(0, len(samples) - 1, TRIED_IMAGES).long(), samples.shape[1:]
        if is_lazy(samples):
            images = [samples.decoder.full_size(samples.pictures[row]) for row in rows]
        else:
            images = samples[rows].cpu()
        with isolated_draws():
            first, second, other = (
                torch.stack([self.on_image(x.clone(), seed, shape) for seed, x in enumerate(images, start)])
                for start in (0, 0, len(images))
            )
        require(first.isfinite().all(), f"{self.field} gives NaN or infinity")
        require(
            torch.equal(first, second),
            f"{self.field} keeps a state or a generator of its own, so no run could be repeated or resumed: "
            "draw from the global generator of torch, NumPy or random",
        )
        require(
            is_random or (torch.equal(first, other) and not any("Random" in type(x).__name__ for x in self.steps)),
            f"{self.field} must not be random: random transforms belong in data.augment",
        )
        if scale and not math.isnan(scale.low) and samples.dtype != torch.uint8:
            self._check_range(images, first, scale.low, scale.high)

    def _check_range(self, images: Any, results: Tensor, low: float, high: float) -> None:
        """Refuses transforms that would clip or rescale floats which run from `low` to `high`."""
        if low < 0 or high > 1:
            for step in filter(is_torchvisions, within(self.steps)):
                require(
                    type(step).__name__ not in NEED_UNIT_RANGE or not getattr(step, "clip", True),
                    f"{self.field}: {type(step).__name__} needs bytes or pixels from 0 to 1, and would clip this "
                    f"data, which runs from {low} to {high}",
                )
        least, most = min(low, 0), max(high, 0)  # Padding brings zeros.
        margin = (most - least) / 2
        is_shrunk = 0 < results.abs().max() < images.abs().max() / 10
        require(
            least - margin <= results.min() and results.max() <= most + margin and not is_shrunk,
            f"{self.field} changes the scale, from {low:.3g} to {high:.3g} into {results.min():.3g} to "
            f"{results.max():.3g}: {OUR_JOB}",
        )


def transforms_of(setting: Any, name: str) -> Any:
    """Builds the `Transforms` for the setting called `name`.

    `augment` may also be a bool. If there is no transform, the result is False for `augment` and None otherwise.
    """
    if name == "augment" and isinstance(setting, int | np.bool_) and setting in (0, 1):
        return bool(setting)
    if setting is not None and setting is not False and (found := Transforms(setting, f"data.{name}")).steps:
        return found
    return False if name == "augment" else None


def draw_seeds(count: int, rng: torch.Generator) -> list[int]:
    return torch.randint(2**62, (count,), generator=rng).tolist()


@contextmanager
def isolated_draws() -> Iterator[None]:
    """Restores the global generators of torch, Python and NumPy on leaving. Autocast is off within it."""
    with isolate_rng(include_cuda=False), torch.autocast("cpu", enabled=False):
        yield
