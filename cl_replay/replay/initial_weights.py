"""Loading weights that may be from before an extension added outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def grown(value: Tensor, shape: Sequence[int], fill: float = 0) -> Tensor:
    """Returns a larger tensor of this `shape` that starts with `value`, and has `fill` everywhere else."""
    whole = value.new_full(tuple(shape), fill)
    whole[tuple(map(slice, value.shape))] = value
    return whole


@torch.no_grad()
def inherit(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Copies `weights` into the model. Entries that they lack, such as a head's new rows, stay as they are."""
    present = model.state_dict()
    for name in present.keys() & weights.keys():
        present[name][tuple(map(slice, weights[name].shape))] = weights[name].to(present[name].device)


def restart(model: nn.Module, initial: dict[str, Tensor]) -> None:
    """Resets the model to the `initial` weights, and adds to `initial` any weights that the model has gained."""
    inherit(model, initial)
    for name, value in model.state_dict().items():
        # Other integers and masks record which outputs exist, so a restart must not reset them.
        if value.is_floating_point() or name.endswith("num_batches_tracked"):
            initial[name] = value.to("cpu", copy=True)
