"""Initial weights that published protocols ask for."""

from functools import partial

from torch import nn

INITS = {"xavier": nn.init.xavier_uniform_, "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu")}


def initialize(network: nn.Module, kind: str) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            INITS[kind](layer.weight)  # type: ignore[operator]
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
