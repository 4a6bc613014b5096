"""Bias correction, from "Large Scale Incremental Learning"."""

import warnings
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.replay.objectives.base import labels_of
from cl_replay.replay.objectives.blended_distillation import BlendedDistillation
from cl_replay.replay.objectives.calibration import ScaleAndShift
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import View
from cl_replay.settings.type_checks import Positive, Range


class BiC(BlendedDistillation):
    """Trains with `BlendedDistillation`, and after each task corrects the bias towards the new classes.

    The correction is one scale and one shift of the new classes' logits, fitted to samples that were held out of
    training. They are logged as `train/bic_scale` and `train/bic_shift`.

    Args:
        temperature: The temperature of the distillation.
        validation: The fraction of an old class's kept samples to hold out. Every class, old or new, has that same
            number held out, and at least one.
    """

    needs_replay = changes_logits = True

    def __init__(
        self, temperature: Positive = 2.0, validation: Annotated[float, Range(above=0, below=1)] = 0.1
    ) -> None:
        super().__init__(temperature)
        self.validation = validation

    def build(self, network: Any) -> nn.Module:
        return ScaleAndShift(network.num_outputs)

    def hold_out(self, view: View) -> Tensor | None:
        old, new = (outputs.cpu() for outputs in view.network.old_and_new(view.task))
        counts = (labels := labels_of(view).cpu()).bincount(minlength=len(old))
        can_spare = counts > 1  # A class keeps its only sample for training.
        if not (old.any() and can_spare[new].any()):
            return None
        require(can_spare[old].any(), "BiC holds samples out, so it needs two of a class: make the buffer larger")
        wanted = max(1, int(self.validation * view.only("memory").size / int(old.sum())))
        count = min(wanted, int(counts[can_spare].min()) - 1)
        order, held = torch.randperm(view.size, generator=view.generator), torch.zeros(view.size, dtype=torch.bool)
        for label in can_spare.nonzero().flatten().tolist():
            held[order[labels[order] == label][:count]] = True
        return held

    def after_task(self, view: View) -> None:
        if (held := view.only("held_out")).size:
            if held.size < 30:
                warnings.warn(f"BiC has only {held.size} held-out samples: raise validation", stacklevel=1)
            logits, labels = held.collect(lambda batch: batch.logits), held.collect(lambda batch: batch.y)
            scale, shift = view.module.fit(logits, labels, view.network.old_and_new(view.task)[1])
            view.log("bic_scale", scale)
            view.log("bic_shift", shift)

    def check_with(self, others: Combination) -> None:
        super().check_with(others)
        others.require_own_weights(self)
