"""Temperature scaling, from "On Calibration of Modern Neural Networks", for scores that are not logits."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cl_replay.replay.parts.access import Outputs, Tensors, View
from cl_replay.replay.readouts.base import Readout

LEVERAGE = "leverage"
"""An optional key among a readout's fitted tensors.

It holds the share of a training sample's scores that comes from the sample's own label. Calibration removes that
share, so that training samples score as unseen ones would.
"""


def fit_factor(readout: Readout, fitted: Tensors, view: View) -> Tensor:
    """Returns the factor for the scores that gives their softmax the lowest cross-entropy on the view's samples."""

    def scores_of(batch: Outputs) -> Tensor:
        scores, leverage = readout.scores(batch.features, batch.unmasked, fitted), fitted.get(LEVERAGE, 0)
        as_if_unseen = (scores - leverage * one_hot(batch.y, scores.shape[1])) / (1 - leverage)
        return view.network.mask(as_if_unseen, batch.tasks)

    scores, labels = view.collect(scores_of).double(), torch.cat([batch.y.cpu() for batch in view.batches()])
    # The loss includes one imaginary mistake by the median margin, so the factor is finite even with no real one.
    margin = scores.topk(min(2, scores.shape[1])).values.diff().nanmedian().abs().nan_to_num(1, 1).clamp_min(1e-12)

    def loss(factor: Tensor) -> Tensor:
        return cross_entropy(factor * scores, labels, reduction="none").nan_to_num(0, 0).sum() + factor * margin

    return min(torch.logspace(-2, 2, 100) / margin, key=loss).float()
