import pytest
import torch
import torchvision
from support import fit, same_weights, tiny_model, tiny_stream
from torch import nn

from cl_replay import Hybrid, Sequential
from cl_replay.errors import UsageError
from cl_replay.models import Imported, ResNet18
from cl_replay.replay import GradientCosine


def test_the_7x7_stem_is_torchvisions_resnet18():
    theirs, ours = torchvision.models.resnet18().eval(), ResNet18("7x7").build([3, 32, 32]).eval()
    theirs.fc = nn.Identity()
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(ours(x), theirs.to(memory_format=torch.channels_last)(x))


@pytest.mark.parametrize(("stem", "side"), [("3x3", 4), ("3x3-stride2", 2), ("7x7", 1)])
def test_stem_and_width(stem, side):
    assert ResNet18(stem, width=4).build([1, 32, 32])[:-2](torch.zeros(2, 1, 32, 32)).shape == (
        2,
        32,
        side,
        side,
    )


def test_a_pretrained_frozen_backbone_stays_as_it_was(npz):
    pretrained = torchvision.models.shufflenet_v2_x0_5()
    torch.save(pretrained.state_dict(), "pretrained.pt")
    backbone = Imported("torchvision.models.shufflenet_v2_x0_5", weights="pretrained.pt", drop="fc")
    model = fit(tiny_model(Sequential(), backbone=backbone, freeze_backbone=True), tiny_stream(npz, num_tasks=2))
    pretrained.fc = nn.Identity()
    assert same_weights(model.network.backbone, pretrained)
    assert model.network.heads.in_features == 1024


def test_a_module_is_copied_not_trained_in_place(npz):
    mine = nn.Sequential(nn.Flatten(), nn.Linear(192, 5))
    first, second = (fit(tiny_model(backbone=mine), tiny_stream(npz)) for _ in range(2))
    assert same_weights(first, second)
    assert not same_weights(first.network.backbone, mine)


def test_mistakes_are_named(npz):
    with pytest.raises(UsageError, match="FeatureDistance"):
        tiny_model(Hybrid(GradientCosine()), freeze_backbone=True)
    with pytest.raises(UsageError, match=r"set model\.replay\.similarity to FeatureDistance"):
        fit(tiny_model(freeze_backbone=True), tiny_stream(npz))
    with pytest.raises(UsageError, match=r"no features for samples of shape \[3, 8, 8\]"):
        fit(tiny_model(backbone=nn.Linear(5, 5)), tiny_stream(npz))
