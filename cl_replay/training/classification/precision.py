"""A case that PyTorch computes wrongly in bfloat16."""

from contextlib import ExitStack
from typing import Any

import torch

from cl_replay.errors import require
from cl_replay.models.network import Network
from cl_replay.replay.similarity.probe import evaluating


def check_bfloat16(network: Network, precision: str, device: torch.device) -> None:
    """With AVX-512, torch gives varying gradients for a strided convolution on a single pixel in bfloat16."""
    if not (
        precision.startswith("bf16")
        and device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    ):
        return

    def check(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        require(
            max(inputs[0].shape[2:]) > 1 or max(layer.stride) == 1 or max(layer.kernel_size) == 1,
            "on this CPU, torch's bfloat16 gradient is wrong for a strided convolution on a 1 x 1 image, which "
            "these small images lead to: use full precision, a stem with no stride, or data.pad_to",
        )

    with ExitStack() as hooks, evaluating(network), torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(check))
        network(network.example())
