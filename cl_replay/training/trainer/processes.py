"""What the processes of a distributed run exchange. With one process, each function does nothing."""

from collections.abc import Iterable
from itertools import compress
from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

T = TypeVar("T")
Processes = Any
"""The trainer's strategy, which is either for one device or for DDP."""
ONE_PROCESS = SingleDeviceStrategy()


def share_of(processes: Processes, count: int) -> slice:
    """Selects this process's share of `count` rows. A process that would get none repeats the last row."""
    return slice(min(processes.global_rank, count - 1), None, processes.world_size)


def gather(processes: Processes, value: T) -> list[T]:
    values = [value] * processes.world_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def mean(processes: Processes, value: Any) -> float:
    return float(processes.reduce(torch.tensor(float(value), device=processes.root_device)))


def average_gradients(processes: Processes, parameters: list[torch.nn.Parameter]) -> None:
    """Averages the gradients of parameters that DDP does not track. Some processes may have no gradient."""
    has_gradient = torch.tensor([x.grad is not None for x in parameters], device=processes.root_device)
    for parameter in compress(parameters, processes.reduce(has_gradient.float()).tolist()):
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = processes.reduce(own.contiguous())


def broadcast(processes: Processes, tensors: Iterable[Tensor]) -> None:
    """Gives every process the first one's values, for tensors that DDP does not keep equal."""
    if processes.world_size > 1:
        for tensor in tensors:
            torch.distributed.broadcast(tensor.detach(), src=0)
