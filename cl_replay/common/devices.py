"""What differs between a CPU, a CUDA GPU and Apple's MPS."""

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on the device. Only a copy to CUDA does not wait, since MPS may read a temporary after it is freed."""
    return x if x.device == device else x.to(device, non_blocking=device.type == "cuda")


def for_float64(device: torch.device) -> torch.device:
    return CPU if device.type == "mps" else device


def placed(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """The tensors on the device, but for those that it cannot hold."""
    return {name: x.to(for_float64(device) if x.dtype == torch.float64 else device) for name, x in tensors.items()}


def avoid_channels_last(module: nn.Module, device: torch.device) -> None:
    """On MPS, some versions of torch give BatchNorm wrong gradients in that layout."""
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
