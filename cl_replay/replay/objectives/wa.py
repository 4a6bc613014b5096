"""Weight aligning, from "Maintaining Discrimination and Fairness in Class Incremental Learning"."""

from cl_replay.errors import require
from cl_replay.replay.objectives.blended_distillation import BlendedDistillation
from cl_replay.replay.part import Combination
from cl_replay.replay.parts.access import View


class WA(BlendedDistillation):
    """Trains with `BlendedDistillation`, and after each task rescales the new classes' weights in the head.

    Their mean norm is made equal to that of the old classes, and the biases stay as they are. The factor is logged
    as `train/wa_factor`.

    Args:
        temperature: The temperature of the distillation.
    """

    def after_task(self, view: View) -> None:
        old, new = view.network.old_and_new(view.task)
        if old.any() and new.any():
            weight = view.network.heads.weight
            factor = weight[old].norm(dim=1).mean() / weight[new].norm(dim=1).mean()
            weight[new] *= factor
            view.log("wa_factor", factor)

    def check_with(self, others: Combination) -> None:
        super().check_with(others)
        require(others.head == "Linear", "WA scales the rows of our linear head: set model.head to Linear")
        others.require_own_weights(self)
