"""From "Muon: An optimizer for hidden layers in neural networks", here for convolutions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cl_replay.errors import require

# The published quintic, which pushes all singular values towards 1.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 3


class ConvMuon(Optimizer):
    """Turns each convolution's weights along their orthogonalised gradient. Other parameters get SGD.

    A convolution keeps the norm that it started with, so it should be followed by a normalisation layer.

    Args:
        lr: The rate of SGD.
        momentum: Of SGD.
        weight_decay: Of SGD.
        conv_step: A convolution's step is about `lr * conv_step` of its norm.
        conv_momentum: The convolutions' Nesterov momentum.
        bfloat16: Orthogonalise in that precision, as the original does. It is quicker where the hardware has it.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        conv_step: float = 0.5,
        conv_momentum: float = 0.8,
        bfloat16: bool = False,
    ) -> None:
        settings = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "conv_step": conv_step,
            "conv_momentum": conv_momentum,
        }
        for name, value in settings.items():
            require(value >= 0, f"ConvMuon's {name} must be 0 or more, not {value}")
        require(conv_momentum < 1, f"ConvMuon's conv_momentum must be below 1, not {conv_momentum}")
        super().__init__(params, settings | {"bfloat16": bfloat16})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self.state:
            self._check_convolutions()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                move = _turn if _is_convolution(parameter) else _descend
                move(parameter, parameter.grad, state["momentum_buffer"], group)
        return loss

    def _check_convolutions(self) -> None:
        weights = [each for group in self.param_groups for each in group["params"] if _is_convolution(each)]
        require(weights, "ConvMuon is for convolutions, and none is being trained: use another optimizer")
        require(
            all(each.any() for each in weights),
            "ConvMuon keeps each convolution's norm, so one that starts at zero would never learn",
        )


def orthogonalize(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=LINEAR)
    return matrix


def _is_convolution(parameter: Tensor) -> bool:
    return parameter.ndim >= 4


def _descend(parameter: Tensor, gradient: Tensor, velocity: Tensor, group: dict[str, Any]) -> None:
    velocity.mul_(group["momentum"]).add_(gradient).add_(parameter, alpha=group["weight_decay"])
    parameter.sub_(velocity, alpha=group["lr"])


def _turn(weight: Tensor, gradient: Tensor, velocity: Tensor, group: dict[str, Any]) -> None:
    velocity.mul_(group["conv_momentum"]).add_(gradient)
    # The order of the columns does not matter, and this one needs no copy of channels-last weights.
    ahead = gradient.add(velocity, alpha=group["conv_momentum"]).movedim(1, -1)
    matrix = ahead.flatten(1).bfloat16() if group.get("bfloat16") else ahead.flatten(1)
    direction = orthogonalize(matrix).to(ahead.dtype).reshape(ahead.shape).movedim(-1, 1)
    norm = weight.norm()
    # An orthogonal matrix has the norm sqrt(rank).
    weight.addcmul_(direction, norm, value=-group["lr"] * group["conv_step"] / min(matrix.shape) ** 0.5)
    weight.mul_(norm / weight.norm())
