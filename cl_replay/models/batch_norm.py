"""BatchNorm with a faster backward pass on CPU, for channel counts such as the usual narrow ResNet's 20."""

from typing import Any

import torch
from torch import Tensor, nn

FLOATS_IN_CACHE_LINE = 16


class BatchNorm(nn.BatchNorm2d):
    """The same function as `nn.BatchNorm2d`.

    In channels-last form, torch's threads add up their channel sums side by side. Unless those fill whole cache
    lines, the threads fight over them at every pixel.
    """

    def forward(self, x: Tensor) -> Tensor:
        affected = (
            self.training
            and not torch.compiler.is_compiling()
            and self.momentum is not None
            and self.num_features % FLOATS_IN_CACHE_LINE
            and x.shape[2] * x.shape[3] % FLOATS_IN_CACHE_LINE == 0
            and x.is_cpu
            and x.dtype == self.weight.dtype == torch.float32
            and x.is_contiguous(memory_format=torch.channels_last)
        )
        if not affected:
            return super().forward(x)
        self.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        return _WideBackward.apply(x, self.weight, self.bias, self)


class _WideBackward(torch.autograd.Function):
    """Takes its sums over rows of 16 pixels, which do fill whole cache lines."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        y, mean, inverse_std = torch.native_batch_norm(
            x, weight, bias, layer.running_mean, layer.running_var, True, layer.momentum, layer.eps
        )
        ctx.save_for_backward(x, weight, mean, inverse_std)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        pixels, times = x.numel() // len(weight), FLOATS_IN_CACHE_LINE
        wide_gradient, wide_x = (t.permute(0, 2, 3, 1).reshape(pixels // times, -1) for t in (gradient, x))
        statistics = mean.repeat(times), inverse_std.repeat(times)
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            wide_gradient, wide_x, weight.repeat(times), None, None, *statistics, True, 0.0, [False, True, True]
        )
        of_weight, of_bias = (each.view(times, -1).sum(0) for each in sums)
        # The input's gradient is linear in the output's gradient and in the input.
        scale = weight * inverse_std
        slope = -scale * inverse_std * of_weight / pixels
        offset = -scale * of_bias / pixels - slope * mean
        of_x = torch.addcmul(offset.repeat(times), wide_gradient, scale.repeat(times))
        of_x.addcmul_(wide_x, slope.repeat(times))
        return of_x.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), of_weight, of_bias, None
