"""The usual torchvision transforms, applied to a whole batch on its device. Each image gets its own random draw.

All random numbers are drawn on the CPU. That way no step waits for the device, and every device sees the same
draws.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from cl_replay.common.devices import send
from cl_replay.data.transform_settings import is_torchvisions

Boxes = tuple[Tensor, Tensor, Tensor, Tensor]
"""The top, the left, the height and the width of a box in each image."""
ATTEMPTS = 10
"""How many boxes torchvision draws before it gives up on finding one that fits in the image."""


def can_batch(step: Any) -> bool:
    """Returns whether this module can apply the transform, with all of its arguments, to a whole batch."""
    if not is_torchvisions(step):
        return False
    match type(step).__name__:
        case "RandomApply":  # A crop would leave only some of the images at another size.
            return all(can_batch(each) and "Crop" not in type(each).__name__ for each in step.transforms)
        case "RandomCrop":
            return (
                step.padding_mode != "symmetric" and isinstance(step.fill, int | float) and not step.pad_if_needed
            )
        case "RandomResizedCrop":
            return step.interpolation in ("bilinear", v2.InterpolationMode.BILINEAR) and step.antialias is True
        case "RandomErasing":
            return step.value not in (None, "random")
        case name:
            return name in FORMS


def apply_batched(steps: Sequence[Any], x: Tensor, rng: Generator) -> Tensor:
    for step in steps:
        form = partial(FORMS[type(step).__name__], step, rng=rng)
        x = _change_some(x, torch.rand(len(x), generator=rng) < step.p, form) if hasattr(step, "p") else form(x)
    return x


def resized_crop(x: Tensor, boxes: Boxes, size: Sequence[int]) -> Tensor:
    """Crops each image to its box and resizes it, with bilinear interpolation and antialiasing.

    That resizing is linear, so it takes one matrix product for an image's rows and one for its columns.
    """
    real = x if x.dtype == torch.float64 else x.float()

    def weights(start: Tensor, length: Tensor, before: int, after: int) -> Tensor:
        start, length = (send(each.to(real.dtype), x.device)[:, None, None] for each in (start, length))
        old, new = (torch.arange(count, device=x.device) + 0.5 for count in (before, after))
        old, step = old - start, length / after
        near = (1 - (old - new[:, None] * step).abs() / step.clamp(min=1)).clamp(min=0) * (old > 0) * (old < length)
        return (near / near.sum(2, keepdim=True))[:, None]

    with torch.autocast(x.device.type, enabled=False):  # A replayed batch is drawn inside the step.
        down, across = map(weights, boxes[:2], boxes[2:], x.shape[2:], size)
        real = down @ real @ across.mT
    return (real if x.is_floating_point() else real.round()).to(x.dtype)


def erase(x: Tensor, boxes: Boxes, value: Any) -> Tensor:
    def inside(start: Tensor, length: Tensor, count: int) -> Tensor:
        offsets = torch.arange(count) - start[:, None]
        return send((offsets >= 0) & (offsets < length[:, None]), x.device)

    rows, columns = map(inside, boxes[:2], boxes[2:], x.shape[2:])
    fill = send(torch.tensor(value).to(x.dtype).view(-1, 1, 1), x.device)
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], fill, x)


def adjust(name: str, x: Tensor, factors: Tensor) -> Tensor:
    """Does what torchvision's `adjust_<name>` does, with a separate factor for each image."""
    if x.shape[1] == 1 and name in ("saturation", "hue"):
        return x
    factors, is_float = send(factors, x.device).view(-1, 1, 1, 1), x.is_floating_point()
    if name == "hue":
        return functional.to_dtype(_turn_hue(functional.to_dtype(x, scale=True), factors), x.dtype, scale=True)
    mixed = x * factors
    if name != "brightness":
        grey = functional.rgb_to_grayscale(x).to(mixed.dtype)
        mixed += (grey.mean((1, 2, 3), keepdim=True) if name == "contrast" else grey) * (1 - factors)
    return mixed.clamp(0, 1 if is_float else 255).to(x.dtype)


def _turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-12) + 6 * turns
    sector = (sixths + torch.arange(5, 0, -2, device=x.device)[:, None, None]) % 6
    return value - chroma * torch.minimum(sector, 4 - sector).clamp(0, 1)


def crop_boxes(step: Any, shape: Sequence[int], rng: Generator) -> Boxes:
    """Draws a box for each image of a batch of this shape, as `RandomResizedCrop` would."""
    count, _, height, width = shape
    across, down = _sides(step, count, height * width, rng)
    found, down, across = _first((across > 0) & (across <= width) & (down > 0) & (down <= height), down, across)
    down = down.where(found, min(height, round(width / min(step.ratio))))
    across = across.where(found, min(width, round(height * max(step.ratio))))
    top, left = (_up_to(room, rng).where(found, room // 2) for room in (height - down, width - across))
    return top, left, down, across


def erased_boxes(step: Any, shape: Sequence[int], rng: Generator) -> Boxes:
    """Draws a box for each image, as `RandomErasing` would. If no attempt fits, the box is empty."""
    count, _, height, width = shape
    down, across = _sides(step, count, height * width, rng)
    found, down, across = _first((down < height) & (across < width), down, across)
    down, across = down * found, across * found
    return _up_to(height - down, rng), _up_to(width - across, rng), down, across


def _sides(step: Any, count: int, area: int, rng: Generator) -> tuple[Tensor, Tensor]:
    areas = area * torch.empty(count, ATTEMPTS).uniform_(*step.scale, generator=rng)
    ratios = torch.empty(count, ATTEMPTS).uniform_(*map(math.log, step.ratio), generator=rng).exp()
    return (areas * ratios).sqrt().round().long(), (areas / ratios).sqrt().round().long()


def _first(fits: Tensor, *attempts: Tensor) -> list[Tensor]:
    """Returns, for each image, whether any attempt fits, and the values of the first that does."""
    first = fits.byte().argmax(1, keepdim=True)
    return [each.gather(1, first)[:, 0] for each in (fits, *attempts)]


def _up_to(most: Tensor, rng: Generator) -> Tensor:
    return torch.randint(2**62, most.shape, generator=rng) % (most + 1)


def _change_some(x: Tensor, chosen: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not chosen.any():
        return x
    rows = send(chosen.nonzero()[:, 0], x.device)
    return x.index_copy(0, rows, change(x.index_select(0, rows)))


def _random_crop(step: Any, x: Tensor, rng: Generator) -> Tensor:
    if padding := step.padding:
        # v2 holds them as left, right, top and bottom.
        padding = [padding[side] for side in (0, 2, 1, 3)] if isinstance(step, v2.RandomCrop) else padding
        x = functional.pad(x, padding, step.fill, step.padding_mode)
    rows, columns = (
        send(torch.randint(before - after + 1, (len(x), 1), generator=rng) + torch.arange(after), x.device)
        for before, after in zip(x.shape[2:], step.size, strict=True)
    )
    images = torch.arange(len(x), device=x.device).view(-1, 1, 1)
    return x[images, :, rows.unsqueeze(2), columns.unsqueeze(1)].movedim(3, 1)


def _random_resized_crop(step: Any, x: Tensor, rng: Generator) -> Tensor:
    return resized_crop(x, crop_boxes(step, x.shape, rng), step.size)


def _random_erasing(step: Any, x: Tensor, rng: Generator) -> Tensor:
    return erase(x, erased_boxes(step, x.shape, rng), step.value)


def _color_jitter(step: Any, x: Tensor, rng: Generator) -> Tensor:
    names = [name for name in ("brightness", "contrast", "saturation", "hue") if getattr(step, name)]
    factors = [torch.empty(len(x)).uniform_(*getattr(step, name), generator=rng) for name in names]
    # Each image has its own order of the adjustments.
    for due in torch.rand(len(names), len(x), generator=rng).argsort(0):
        for number, name in enumerate(names):
            x = _change_some(x, due == number, partial(adjust, name, factors=factors[number][due == number]))
    return x


FORMS: dict[str, Callable[..., Tensor]] = {
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _random_resized_crop,
    "ColorJitter": _color_jitter,
    "RandomApply": lambda step, x, rng: apply_batched(step.transforms, x, rng),
    "RandomHorizontalFlip": lambda step, x, rng: x.flip(3),
    "RandomGrayscale": lambda step, x, rng: functional.rgb_to_grayscale(x).expand_as(x),
    "RandomErasing": _random_erasing,
}
"""The batched form of each transform. One with a probability `p` is given only the images that were drawn for it.
"""
