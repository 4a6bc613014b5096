"""A low-rank adapter for each task, on a backbone that only the first task trains."""

import torch
from torch import nn

from cl_replay.models import Backbone
from cl_replay.replay import Update


class AdaptedNet(nn.Module):
    takes_task = True

    def __init__(self, inputs, width):
        super().__init__()
        self.shared = nn.Linear(inputs, width)
        self.adapters = nn.ModuleList()

    def forward(self, x, task):
        x = x.flatten(1)
        hidden = self.shared(x)
        if task is not None:
            for number, adapter in enumerate(self.adapters):
                hidden = hidden + adapter(x) * (task == number)[:, None]
        return hidden.relu()


class Adapted(Backbone):
    def __init__(self, width: int = 64):
        self.width = width

    def build(self, shape):
        return AdaptedNet(torch.Size(shape).numel(), self.width)


class AddAdapter(Update):
    def __init__(self, rank: int = 4):
        self.rank = rank

    def expand(self, network, task):
        net = network.backbone
        if task:
            network.freeze(net)
        down = nn.Linear(net.shared.in_features, self.rank, bias=False)
        up = nn.Linear(self.rank, net.shared.out_features, bias=False)
        nn.init.zeros_(up.weight)
        net.adapters.append(nn.Sequential(down, up))
