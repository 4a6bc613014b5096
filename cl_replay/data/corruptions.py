"""Corruptions, which make one task less like the others. The result depends only on the image and the seed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image

from cl_replay.common.hashing import crc
from cl_replay.common.seeding import derive_seed
from cl_replay.data import storage
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError, require, require_choice

# Listed here so that checking a name does not load OpenCV and Numba.
IMAGECORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
# The default and the greatest strength of our own corruptions: in degrees, as a share of pixels, and of labels.
OWN = {"rotation": (180.0, 180.0), "color_swap": (0.5, 1.0), "label_noise": (0.2, 1.0)}
DEFAULT_SEVERITY = 3
SMALLEST_SIDE = 32


@dataclass(frozen=True)
class Corruption:
    name: str
    strength: float

    @classmethod
    def parse(cls, text: str, field: str = "corruption") -> "Corruption":
        """Reads `name` or `name:strength`. `field` is the setting to name in an error."""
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
    """Applies the corruptions of `chain` to each sample, in order."""
    if not chain or not len(samples.y):
        return samples
    y = samples.y.clone()

    def change(row: int, x: torch.Tensor) -> torch.Tensor:
        image_seed = crc([x.numpy().tobytes()])
        for corruption in chain:
            # Each seed follows from the last, so a corruption that comes twice in a chain draws anew.
            image_seed = derive_seed(seed, corruption.name, image_seed) % 2**32
            if corruption.name == "label_noise":
                y[row] = _noisy_label(int(y[row]), corruption.strength, num_classes, image_seed)
                continue
            require(
                x.dtype == torch.uint8 and x.ndim == 3 and len(x) in (1, 3),
                f"{corruption.name} needs uint8 images, grey or RGB, not {x.dtype} of shape {tuple(x.shape)}",
            )
            x = torch.tensor(_change(x.permute(1, 2, 0).numpy(), corruption, image_seed)).permute(2, 0, 1)
        return x[None]

    with isolate_rng(include_cuda=False):
        return Samples(storage.collect(itertools.starmap(change, enumerate(samples.x)), len(y)), y, samples.ids)


def _noisy_label(label: int, share: float, num_classes: int, seed: int) -> int:
    require(num_classes > 1, "label_noise needs a task with two classes or more")
    rng = np.random.default_rng(seed)
    return (label + int(rng.integers(1, num_classes))) % num_classes if rng.random() < share else label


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
    seeding = {"seed": seed} if corruption.name in ("glass_blur", "impulse_noise") else {}
    np.random.seed(seed)
    pixels = imagecorruptions.corrupt(np.array(picture), int(corruption.strength), corruption.name, **seeding)
    return Image.fromarray(pixels)
