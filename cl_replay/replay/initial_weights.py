"""Loading weights that may be from before an extension added outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def grown(value: Tensor, shape: Sequence[int], fill: float = 0) -> Tensor:
    whole = value.new_full(tuple(shape), fill)
    whole[tuple(map(slice, value.shape))] = value
    return whole


@torch.no_grad()
def inherit(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Entries that `weights` lack, as in a grown head, stay as they are."""
    present = model.state_dict()
    for name in present.keys() & weights.keys():
        present[name][tuple(map(slice, weights[name].shape))] = weights[name].to(present[name].device)


def restart(model: nn.Module, initial: dict[str, Tensor]) -> None:
    """Give `model` the `initial` weights. Any that are new, as in a grown head, are added to them."""
    inherit(model, initial)
    for name, value in model.state_dict().items():
        # Other whole numbers and masks say which outputs exist, which must not be forgotten.
        if value.is_floating_point() or name.endswith("num_batches_tracked"):
            initial[name] = value.to("cpu", copy=True)
