"""One link of a depthwise chain in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops._core.levels import to_levels, to_tokens
from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.tower.depthwise.call import Call


def depthwise(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    input, weight, bias, moments, scale, shift, running, sizes, gelu, momentum, eps = call
    weight, bias = weight.to(input.dtype), bias.to(input.dtype)
    if weight.shape[0] > input.shape[2]:
        input = input.repeat(1, 1, weight.shape[0] // input.shape[2])
    levels = []
    for index, x in enumerate(to_levels(input, sizes)):
        if moments is not None:
            mean, inverse_deviation = moments[:, index, :, None, None]
            x = (x - mean) * inverse_deviation
        if scale is not None and shift is not None:
            x = x * scale[:, None, None] + shift[:, None, None]
        x = F.conv2d(x.to(input.dtype), weight, bias, padding="same", groups=len(weight))
        levels.append(F.gelu(x) if gelu else x)
    if running is None:
        return to_tokens(levels), input.new_empty(0), input.new_empty(0)
    return to_tokens(levels), *_measure(levels, running, momentum, eps)


def _measure(
    levels: list[Tensor], running: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    running = running.to(wide_type(levels[0]))
    moments = []
    for x in levels:
        mean, variance = running
        if (count := x[:, 0].numel()) > 1:
            variance, mean = torch.var_mean(x.to(running.dtype), dim=(0, 2, 3), correction=0)
            measured = torch.stack([mean, variance * count / (count - 1)])
            running = running.lerp(measured.detach(), momentum)
        moments.append(torch.stack([mean, (variance + eps).rsqrt()]))
    return torch.stack(moments, dim=1), running
