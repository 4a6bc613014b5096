"""What differs between a CPU, a CUDA GPU and Apple's MPS."""

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def send(x: Tensor, device: torch.device) -> Tensor:
    """Moves `x` to the device.

    Only copies to CUDA are asynchronous, since MPS may read a tensor after it is freed.
    """
    return x if x.device == device else x.to(device, non_blocking=device.type == "cuda")


def for_float64(device: torch.device) -> torch.device:
    """The device on which to hold float64 tensors: this one, or the CPU in place of MPS."""
    return CPU if device.type == "mps" else device


def placed(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Moves the tensors to the device. Those in float64 go to the CPU if the device cannot hold them."""
    return {name: x.to(for_float64(device) if x.dtype == torch.float64 else device) for name, x in tensors.items()}


def avoid_channels_last(module: nn.Module, device: torch.device) -> None:
    """Makes the weights contiguous on MPS, where BatchNorm can get wrong gradients in channels-last format."""
    if device.type == "mps":
        module.to(memory_format=torch.contiguous_format)


def free_bytes(device: torch.device) -> int:
    """The device's free memory, or 0 where we cannot tell."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return 0


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"cpu ({threads} {'thread' if threads == 1 else 'threads'})"
    return device.type
