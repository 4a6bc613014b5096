"""Going back to where training started, for a strategy that learns each task from scratch."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def restart(model: nn.Module, initial: dict[str, Tensor]) -> None:
    """Give `model` the `initial` weights. Any that are new, as in a grown head, are added to them."""
    for name, value in model.state_dict().items():
        # Other whole numbers and masks say which outputs exist, which must not be forgotten.
        if not (value.is_floating_point() or name.endswith("num_batches_tracked")):
            continue
        if name in initial:
            value[tuple(map(slice, initial[name].shape))] = initial[name].to(value.device)
        initial[name] = value.to("cpu", copy=True)
