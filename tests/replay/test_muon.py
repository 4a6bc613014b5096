import numpy as np
import pytest
import torch
from support import fit, tiny_model, tiny_stream
from torch import nn

from cl_replay import Concurrent
from cl_replay.errors import UsageError
from cl_replay.models import MLP
from cl_replay.replay import ConvMuon, Recipe


def by_svd(matrix):
    """The published iteration acts on each singular value alone."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (8, 2, 1, 1)])
def test_a_convolution_turns_along_its_orthogonalised_momentum_and_keeps_its_norm(shape, layout):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=shape)
    norm, velocity = np.linalg.norm(expected), np.zeros(shape)
    weight = nn.Parameter(torch.tensor(expected).contiguous(memory_format=layout))
    optimizer = ConvMuon([weight], lr=0.2, weight_decay=0.3, conv_step=0.5, conv_momentum=0.7)
    for _ in range(3):
        gradient = rng.normal(size=shape)
        weight.grad = torch.tensor(gradient).contiguous(memory_format=layout)
        optimizer.step()
        velocity = 0.7 * velocity + gradient
        direction = by_svd((gradient + 0.7 * velocity).reshape(shape[0], -1))
        expected = expected - 0.1 * norm * direction.reshape(shape) / min(direction.shape) ** 0.5
        expected *= norm / np.linalg.norm(expected)
        np.testing.assert_allclose(weight.detach(), expected, atol=1e-6)


def test_other_parameters_get_torchs_sgd_under_one_cycle():
    ends = []
    for name in ("ConvMuon", "SGD"):
        torch.manual_seed(0)
        head, convolution = nn.Linear(3, 2), nn.Conv2d(1, 1, 1)
        schedule = {"scheduler": "OneCycleLR", "scheduler_args": {"max_lr": 0.1}, "scheduler_interval": "step"}
        recipe = Recipe(epochs=1, optimizer=name, weight_decay=0.1, **schedule)
        optimizer = recipe.build_optimizer([*head.parameters(), convolution.weight])
        scheduler = recipe.build_scheduler(optimizer, 10)
        for _ in range(10):
            optimizer.zero_grad()
            head(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
            scheduler.step()
        ends.append(head.state_dict())
    torch.testing.assert_close(*ends)


def test_a_network_that_it_would_not_train_as_named_is_refused(npz):
    model = tiny_model(Concurrent(), {"optimizer": "ConvMuon"}, backbone=MLP([4]))
    with pytest.raises(UsageError, match="none is being trained"):
        fit(model, tiny_stream(npz))
    with pytest.raises(UsageError, match="starts at zero"):
        ConvMuon([nn.Parameter(torch.zeros(2, 2, 1, 1))]).step()
    with pytest.raises(UsageError, match="conv_momentum"):
        Recipe(optimizer="ConvMuon", optimizer_args={"conv_momentum": 1}).check("model.learning")


def test_bfloat16_rounds_a_step_and_no_more():
    start, gradient = torch.randn(2, 16, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    steps = []
    for bfloat16 in (False, True):
        weight = nn.Parameter(start.clone())
        weight.grad = gradient
        ConvMuon([weight], bfloat16=bfloat16).step()
        steps.append(weight.detach() - start)
    assert 0 < (steps[1] - steps[0]).norm() < 0.05 * steps[0].norm()
