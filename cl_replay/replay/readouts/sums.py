"""What readouts that need no buffer have in common."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cl_replay.common.devices import for_float64
from cl_replay.errors import require
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import Tensors, View
from cl_replay.replay.readouts.base import Readout


class FromSums(Readout):
    """The base class of readouts that add each new sample to running sums.

    They end at the fit to all data, whatever the order of the tasks.
    """

    needs_features = True

    def grow(self, state: Tensors, before: int, now: int) -> None:
        for name in state.keys() & {"y", "xy", "sums"}:
            state[name] = pad(state[name], (0, now - state[name].shape[-1]))

    def check_with(self, others: Combination) -> None:
        require(
            others.freeze_backbone,
            f"{type(self).__name__} sums features over tasks, so they must not change: set model.freeze_backbone",
        )


def new_samples(view: View) -> Iterator[tuple[Tensor, Tensor]]:
    """The features of the new task's samples, and their classes as one-hot rows, in float64."""
    new = (batch for batch in map(view.outputs, view.batches()) if not batch.replayed.any())
    device = for_float64(next(view.network.parameters()).device)
    # Join many batches, since adding to a large matrix costs the same for few rows as for many.
    while batches := [(batch.features, one_hot(batch.y, batch.logits.shape[1])) for batch in islice(new, 32)]:
        features, members = (torch.cat(part).to(device).double() for part in zip(*batches, strict=True))
        yield features, members


def new_counts(view: View, members: Tensor) -> Tensor:
    """Returns how many samples the new task has of each class, with the width, dtype and device of `members`."""
    labels = torch.cat([batch.y[~batch.replayed] for batch in view.batches()])
    return labels.cpu().bincount(minlength=members.shape[1]).to(members)


def add(state: Tensors, name: str, value: Tensor) -> None:
    state[name] = state.get(name, 0) + value
