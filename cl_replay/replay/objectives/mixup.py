"""From "mixup: Beyond Empirical Risk Minimization"."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cl_replay.common.devices import send
from cl_replay.errors import require
from cl_replay.replay.objectives.base import Objective
from cl_replay.replay.parts.access import Batch, Outputs, Step
from cl_replay.settings.type_checks import Positive


class Mixup(Objective):
    """Blends each row with another row of its batch, and blends their cross-entropies in the same proportion.

    Args:
        alpha: The proportion is drawn from Beta(alpha, alpha), once for each batch.
    """

    has_cross_entropy = True

    def __init__(self, alpha: Positive = 0.2) -> None:
        self.alpha = alpha

    def change_batch(self, batch: Batch, step: Step) -> Batch:
        require(not step.network.takes_tokens, "Mixup blends samples, and tokens cannot be blended")
        # torch's beta distribution takes no generator.
        seed = int(torch.randint(2**62, (), generator=step.generator))
        share = np.random.default_rng(seed).beta(self.alpha, self.alpha)
        other = send(torch.randperm(len(batch.y), generator=step.generator), batch.y.device)
        x = batch.x.to(torch.promote_types(batch.x.dtype, torch.float32))
        shares = torch.full_like(batch.y, share, dtype=x.dtype)
        columns = {"mixup y": batch.y[other], "mixup task": batch.task[other], "mixup share": shares}
        return batch.replace(x=x[other].lerp(x, share), columns=batch.columns | columns)

    def loss(self, batch: Outputs) -> Tensor:
        # With a head for each task, the other row's label is scored by its own head.
        others = batch.step.network.mask(batch.unmasked, batch.columns["mixup task"])
        share = batch.columns["mixup share"][0]
        return share * cross_entropy(batch.logits, batch.y) + (1 - share) * cross_entropy(
            others, batch.columns["mixup y"]
        )
