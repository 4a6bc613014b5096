"""Corruptions that make a task less like the others. An image's outcome depends on it and the seed alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from cl_replay.data import storage
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError, require, require_choice
from cl_replay.hashing import crc
from cl_replay.seeding import derive_seed

# Listed here so that checking a name does not load OpenCV and Numba.
IMAGECORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
# Default and greatest strength: degrees either way, share of pixels, share of labels.
OWN = {"rotation": (180.0, 180.0), "color_swap": (0.5, 1.0), "label_noise": (0.2, 1.0)}
DEFAULT_SEVERITY = 3
SMALLEST_SIDE = 32


@dataclass(frozen=True)
class Corruption:
    name: str
    strength: float

    @classmethod
    def parse(cls, text: str, field: str = "corruption") -> "Corruption":
        """From `name` or `name:strength`."""
        name, _, given = (part.strip() for part in text.lower().replace("colour", "color").partition(":"))
        require_choice(field, name, [*IMAGECORRUPTIONS, *OWN])
        default, most = OWN.get(name, (DEFAULT_SEVERITY, 5))
        try:
            strength = float(given or default)
        except ValueError:
            raise UsageError(f"{field}: the strength in {text!r} is not a number") from None
        if name in OWN:
            require(0 <= strength <= most, f"{field}: {name}'s strength runs from 0 to {most:g}, not {given}")
        else:
            require(strength in range(1, 6), f"{field}: {name}'s severity is 1, 2, 3, 4 or 5, not {given}")
        return cls(name, strength)


def corrupt(samples: Samples, chain: Sequence[Corruption], seed: int, num_classes: int) -> Samples:
    if not chain or not len(samples.y):
        return samples
    rows, labels = storage.chunk_rows(samples.x.shape), []

    def change(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x, y = _corrupt_chunk(x, y, chain, seed, num_classes)
        labels.append(y)
        return x

    changed = storage.collect(map(change, storage.chunks(samples.x), samples.y.split(rows)), len(samples.y))
    return Samples(changed, torch.cat(labels))


def _corrupt_chunk(
    x: torch.Tensor, y: torch.Tensor, chain: Sequence[Corruption], seed: int, num_classes: int
) -> Samples:
    identities = [crc([sample.tobytes()]) for sample in x.numpy()]
    for corruption in chain:
        seeds = [derive_seed(seed, corruption.name, identity) % 2**32 for identity in identities]
        # A corruption that comes twice in a chain must not repeat its draws.
        identities = seeds
        if corruption.name == "label_noise":
            require(num_classes > 1, "label_noise needs a task with two classes or more")
            shifts = [_label_shift(corruption.strength, num_classes, each) for each in seeds]
            y = (y + torch.tensor(shifts)) % num_classes
            continue
        require(
            x.dtype == torch.uint8 and x.ndim == 4 and x.shape[1] in (1, 3),
            f"{corruption.name} needs uint8 images, grey or RGB, not {x.dtype} of shape {tuple(x.shape[1:])}",
        )
        images = x.permute(0, 2, 3, 1).numpy()
        changed = [_change(image, corruption, each) for image, each in zip(images, seeds, strict=True)]
        x = torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2)
    return Samples(x, y)


def _label_shift(share: float, num_classes: int, seed: int) -> int:
    rng = np.random.default_rng(seed)
    return int(rng.integers(1, num_classes)) if rng.random() < share else 0


def _change(image: np.ndarray, corruption: Corruption, seed: int) -> np.ndarray:
    height, width, channels = image.shape
    rng = np.random.default_rng(seed)
    if corruption.name == "color_swap":
        require(channels == 3, "color_swap needs RGB images; it would leave these grey ones as they are")
        other_orders = np.array([[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
        swapped = np.take_along_axis(image, other_orders[rng.integers(5, size=(height, width))], axis=2)
        return np.where(rng.random((height, width, 1)) < corruption.strength, swapped, image)
    picture = Image.fromarray(image if channels == 3 else image[..., 0])
    if corruption.name == "rotation":
        result = picture.rotate(rng.uniform(-1, 1) * corruption.strength, Image.Resampling.BILINEAR)
    else:
        large = picture.resize((max(width, SMALLEST_SIDE), max(height, SMALLEST_SIDE)))
        result = _from_library(large, corruption, seed).convert(picture.mode).resize(picture.size)
    return np.asarray(result).reshape(image.shape)


def _from_library(picture: Image.Image, corruption: Corruption, seed: int) -> Image.Image:
    try:
        import imagecorruptions
    except ImportError as error:
        raise UsageError(
            f"{corruption.name} needs OpenCV, which did not load ({error}). On a server without libGL, run: "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
    # These two take a seed and ignore NumPy's global one, which all the others use.
    own_seed = {"seed": seed} if corruption.name in ("glass_blur", "impulse_noise") else {}
    with _numpy_seeded(seed):
        pixels = imagecorruptions.corrupt(np.array(picture), int(corruption.strength), corruption.name, **own_seed)
    return Image.fromarray(pixels)


@contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
