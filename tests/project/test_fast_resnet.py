"""The papers' study trains torchvision's ResNet-18, though it computes the last convolutions in another way."""

import copy
import runpy

import pytest
import torch
from support import ROOT
from torchvision.models import resnet18

study = runpy.run_path(str(ROOT / "studies" / "papers" / "fast_resnet.py"))


@pytest.mark.parametrize("is_training", [True, False])
def test_its_outputs_and_gradients_equal_torchvisions(is_training):
    stock = resnet18(num_classes=5).double().train(is_training)
    fast = study["convert"](copy.deepcopy(stock))
    x, y = torch.randn(6, 3, 32, 32, dtype=torch.float64), torch.arange(6) % 5
    logits = [network(x) for network in (stock, fast)]
    for each in logits:
        torch.nn.functional.cross_entropy(each, y).backward()

    torch.testing.assert_close(*logits)
    torch.testing.assert_close(dict(fast.named_buffers()), dict(stock.named_buffers()))
    for name, parameter in stock.named_parameters():
        layer, expected = fast.get_submodule(name.rpartition(".")[0]), parameter.grad
        if isinstance(layer, study["SmallMapConv"]):
            expected = layer.kept(parameter.grad)
            # The positions that it leaves out have no gradient.
            assert expected.count_nonzero() == parameter.grad.count_nonzero()
        torch.testing.assert_close(fast.get_parameter(name).grad, expected)


def test_another_image_size_is_refused():
    with pytest.raises(ValueError, match="32 x 32"):
        study["backbone"]()(torch.zeros(2, 3, 64, 64))
