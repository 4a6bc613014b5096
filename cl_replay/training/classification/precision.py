"""A case that PyTorch computes wrongly in bfloat16."""

import torch

from cl_replay.errors import require
from cl_replay.models.network import Network


def check_bfloat16(network: Network, precision: str, device: torch.device) -> None:
    """With AVX-512, torch gives varying gradients for a strided convolution on a single pixel in bfloat16."""
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and precision.startswith("bf16"):
        for layer, x in network.trace(torch.nn.Conv2d):
            require(
                max(x.shape[2:]) > 1 or max(layer.stride) == 1 or max(layer.kernel_size) == 1,
                "on this CPU, torch's bfloat16 gradient is wrong for a strided convolution on a 1 x 1 image, which "
                "these small images lead to: use full precision, a stem with no stride, or data.pad_to",
            )
