"""`train_flops` is right, or it is null. Each expected value is counted by hand."""

import numpy as np
import pytest
import torch
from support import fit, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from cl_replay import Finetune
from cl_replay.data import TaskStream

pytestmark = pytest.mark.counts_flops


class Applies(nn.Module):
    """A linear layer to 8 tokens of 4 features, and then a function of them."""

    def __init__(self, function, *layers):
        super().__init__()
        self.embed, self.layers, self.function = nn.Linear(192, 32, bias=False), nn.ModuleList(layers), function

    def forward(self, x):
        return self.function(self.embed(x.flatten(1)).view(-1, 1, 8, 4), *self.layers).flatten(1)


def flops_of_a_sample(npz, backbone, learning=None, **flags):
    model = tiny_model(Finetune(), {"batch_size": 10, "lr": 0.001, **(learning or {})}, backbone=backbone)
    history = fit(model, tiny_stream(npz, num_tasks=1), **flags).history
    return history.train_flops and history.train_flops / history.samples_trained


EMBEDDING, HEAD = 2 * 2 * 192 * 32, 3 * 2 * 32 * 6


def test_a_depthwise_convolution_costs_three_forward_passes(npz):
    layer = nn.Conv2d(8, 8, 3, padding=1, groups=8)
    backbone = Applies(lambda x, conv: conv(x.view(-1, 8, 2, 2)), layer)
    assert flops_of_a_sample(npz, backbone) == EMBEDDING + HEAD + 3 * 2 * 32 * 9


def test_attention_counts_on_a_cpu(npz):
    """Two products forward. Backward there are four, and the scores are computed again."""
    backbone = Applies(lambda x: scaled_dot_product_attention(x, x, x))
    assert flops_of_a_sample(npz, backbone) == EMBEDDING + HEAD + 7 * 2 * 8 * 8 * 4


def test_an_optimizers_own_products_count_once_for_each_of_its_steps(npz):
    def flops(batches):
        backbone = Applies(lambda x, conv: conv(x), nn.Conv2d(1, 1, 3, padding=1))
        return flops_of_a_sample(npz, backbone, {"optimizer": "ConvMuon"}, accumulate_grad_batches=batches)

    network = EMBEDDING + HEAD + 3 * 2 * 32 * 9
    assert flops(1) - network == pytest.approx(4 * (flops(4) - network)) != 0


@pytest.mark.parametrize(
    "backbone",
    [
        Applies(lambda x: torch.cond(x.sum() > 0, torch.relu, torch.tanh, (x,))),
        Applies(lambda x, layer: layer(x[:, 0])[0], nn.LSTM(4, 4, batch_first=True)),
        Applies(lambda x, expert: x + expert(x[x[..., 0] > 0]).sum(), nn.Linear(4, 4)),
    ],
    ids=["a branch", "a fused kernel", "a cost that depends on the data"],
)
def test_what_cannot_be_counted_trains_and_is_null(npz, backbone):
    assert flops_of_a_sample(npz, backbone) is None


def test_tokens_are_not_counted():
    np.savez("text.npz", x=np.random.default_rng(0).integers(50, size=(40, 6)), y=np.arange(40) % 2)
    assert (
        fit(tiny_model(backbone=nn.EmbeddingBag(50, 4)), TaskStream("text.npz", axes="NT")).history.train_flops
        is None
    )
