"""What the libraries' modules share."""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cl_replay.errors import UsageError
from cl_replay.models.backbones import MissingWeights
from cl_replay.models.preprocessing import Transform


class Loaded(NamedTuple):
    network: nn.Module
    """From a batch of the transform's results to features."""
    transform: Transform
    settings: dict[str, Any]
    """What `rebuild` needs, as JSON."""


class Unsupported(MissingWeights):
    """A network that we cannot run as it was trained. A checkpoint that holds it still opens."""


def import_library(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this backbone needs {module}: pip install '.[{extra}]' in a clone of cl_replay"
        ) from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def run(name: str, network: nn.Module, x: Tensor) -> Tensor:
    """The features of a trial batch. The network is left in evaluation mode."""
    try:
        return network.eval()(x)
    except Exception as error:  # A network of fixed size may assert, raise or just fail.
        raise Unsupported(
            f"{name} cannot take images of {x.shape[2]} x {x.shape[3]} pixels ({one_line(error)}): "
            "if its size is fixed, set model.backbone.size to null"
        ) from error


def unused_parameters(network: nn.Module, features: Tensor) -> list[str]:
    """The names of those that `features` do not depend on."""
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(features.sum(), list(trained.values()), allow_unused=True)
    return [name for name, gradient in zip(trained, gradients, strict=True) if gradient is None]
