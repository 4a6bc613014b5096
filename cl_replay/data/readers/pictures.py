"""Converts one picture to pixels, in the same way for folders and for data sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cl_replay.errors import UsageError, require


@contextmanager
def opened(path: Path | str, content: BinaryIO | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(content or path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from error


def upright_size(image: Image.Image) -> tuple[int, int]:
    sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    return (image.height, image.width) if sideways else image.size


def is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        return bool((colours == colours[..., :1]).all())
    return image.mode in ("1", "L", "LA") or image.mode.startswith("I")


def as_pixels(image: Image.Image, mode: str, size: tuple[int, int] | None) -> np.ndarray:
    """Returns a picture's pixels in the Pillow `mode` L, RGB or I;16.

    The picture is turned upright and put on white where it is transparent. With a `size`, it is scaled and cropped.
    """
    require(image.mode not in ("F", "I"), "its 32-bit pixels have no set range; save the data as an .npz file")
    image = ImageOps.exif_transpose(image)
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image).astype(np.float32))
    elif image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert(mode)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
    elif image.mode != mode:
        image = image.convert(mode)
    pixels = np.asarray(ImageOps.fit(image, size) if size and size != image.size else image)
    return pixels.round().clip(0, 65535).astype("<u2") if mode == "I;16" else pixels
