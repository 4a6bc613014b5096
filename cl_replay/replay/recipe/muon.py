"""From "Muon: An optimizer for hidden layers in neural networks", here for convolutions."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cl_replay.errors import require
from cl_replay.settings.type_checks import NonNegative, Range, checked

# The published quintic, which pushes all singular values towards 1.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 3


class ConvMuon(Optimizer):
    """An optimizer that moves convolutions along their orthogonalised gradient, and all other parameters by SGD.

    A convolution keeps the norm that it started with, so it should be followed by a normalisation layer.

    Args:
        params: The parameters or parameter groups to train.
        lr: The learning rate.
        momentum: The momentum of the parameters that SGD trains.
        weight_decay: The weight decay of the parameters that SGD trains.
        conv_step: A step moves a convolution by about `lr * conv_step` of its norm.
        conv_momentum: The Nesterov momentum of the convolutions.
        bfloat16: Whether to orthogonalise in bfloat16, as the original does. That is faster on hardware that
            supports it.
    """

    @checked
    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.1,
        momentum: NonNegative = 0.9,
        weight_decay: NonNegative = 0.0,
        conv_step: NonNegative = 0.5,
        conv_momentum: Annotated[float, Range(at_least=0, below=1)] = 0.8,
        bfloat16: bool = False,
    ) -> None:
        settings = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "conv_step": conv_step,
            "conv_momentum": conv_momentum,
            "bfloat16": bfloat16,
        }
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self.state:
            self._check_convolutions()
        for group in self.param_groups:
            # Convolutions of one shape are turned together, and all other parameters descend together.
            by_kind = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_kind[parameter.shape if _is_convolution(parameter) else None].append(parameter)
            for shape, parameters in by_kind.items():
                move = _turn if shape else _descend
                move(parameters, [each.grad for each in parameters], list(map(self._velocity, parameters)), group)
        return loss

    def _velocity(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]

    def _check_convolutions(self) -> None:
        weights = [each for group in self.param_groups for each in group["params"] if _is_convolution(each)]
        require(weights, "ConvMuon is for convolutions, and none is being trained: use another optimizer")
        require(
            all(each.any() for each in weights),
            "ConvMuon keeps each convolution's norm, so one that starts at zero would never learn",
        )


def _is_convolution(parameter: Tensor) -> bool:
    return parameter.ndim >= 4


def _descend(parameters: list[Any], gradients: list[Any], velocities: list[Tensor], group: dict[str, Any]) -> None:
    torch._foreach_mul_(velocities, group["momentum"])
    torch._foreach_add_(velocities, gradients)
    torch._foreach_add_(velocities, parameters, alpha=group["weight_decay"])
    torch._foreach_sub_(parameters, velocities, alpha=group["lr"])


def _turn(weights: list[Any], gradients: list[Any], velocities: list[Tensor], group: dict[str, Any]) -> None:
    torch._foreach_mul_(velocities, group["conv_momentum"])
    torch._foreach_add_(velocities, gradients)
    ahead = torch.stack(torch._foreach_add(gradients, velocities, alpha=group["conv_momentum"]))
    matrices = ahead.flatten(2)
    directions = _orthogonalize(matrices.bfloat16() if group.get("bfloat16") else matrices).to(ahead.dtype)
    # An orthogonal matrix has the norm sqrt(rank).
    norms, rate = torch._foreach_norm(weights), group["lr"] * group["conv_step"] / min(matrices.shape[1:]) ** 0.5
    torch._foreach_addcmul_(weights, directions.reshape(ahead.shape).unbind(), norms, -rate)
    torch._foreach_mul_(weights, torch._foreach_div(norms, torch._foreach_norm(weights)))


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Keeps each matrix's singular vectors, and brings all but its smallest singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=LINEAR)
    return matrices
