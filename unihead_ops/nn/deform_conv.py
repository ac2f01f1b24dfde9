"""Deformable convolution as modules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops._core.levels import level_sizes, to_tokens
from unihead_ops._core.tensors import autocast
from unihead_ops._core.torch_private import has_global_hooks
from unihead_ops.nn._recognition import is_conv
from unihead_ops.ops.deform_conv import deform_conv2d, deform_conv_levels
from unihead_ops.ops.deform_conv.geometry import IntPair, as_pair
from unihead_ops.ops.deform_conv.op import OPERATOR


class _DeformConvBase(nn.Module):
    """The weights and the window, with the names and initial values of `nn.Conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups is {groups}; expected a divisor of in_channels, {in_channels}, "
                f"and of out_channels, {out_channels}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = as_pair("kernel_size", kernel_size, 1)
        self.stride = as_pair("stride", stride, 1)
        self.padding = as_pair("padding", padding, 0)
        self.dilation = as_pair("dilation", dilation, 1)
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *window, mask)


class DeformConv2d(_DeformConvBase):
    """`torchvision.ops.DeformConv2d` on the fused operator. The caller supplies the offsets."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._convolve(input, offset, mask)


class ModulatedDeformConv2dPack(_DeformConvBase):
    """DCNv2 that predicts its own offsets and mask, and so stands in for an `nn.Conv2d`.

    Two thirds of the channels of `conv_offset` are the offsets, and the last third are the mask's
    logits. It starts at zero. The state dict is that of mmcv's module of the same name.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        offset_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        if offset_groups < 1 or in_channels % offset_groups:
            raise ValueError(
                f"offset_groups is {offset_groups}; expected a divisor of {in_channels} channels"
            )
        self.offset_groups = offset_groups
        self.conv_offset = nn.Conv2d(
            in_channels,
            3 * offset_groups * math.prod(self.kernel_size),
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
        )
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, *_offset_and_mask(self.conv_offset(input), dim=1))

    def forward_levels(self, levels: Sequence[Tensor]) -> Tensor:
        """Convolves all NCHW levels in one launch, and returns them as tokens, `(B, S, C_out)`."""
        if not OPERATOR.fuses(levels[0]):
            return to_tokens([self(level) for level in levels])
        predicted = self._predict_on_levels(levels)
        return deform_conv_levels(
            to_tokens(levels),
            *_offset_and_mask(predicted, dim=2),
            self.weight,
            self.bias,
            level_sizes(levels),
            self.stride,
            self.padding,
            self.dilation,
        )

    def _predict_on_levels(self, levels: Sequence[Tensor]) -> Tensor:
        """On a GPU, each call of `conv_offset` would convert its weight and add its bias anew."""
        conv: Any = self.conv_offset
        first = levels[0]
        shape = conv.in_channels, conv.out_channels, self.kernel_size[0]
        if first.is_cpu or has_global_hooks() or not is_conv(conv, *shape):
            return to_tokens([conv(level) for level in levels])
        layout = torch.channels_last if first.stride(1) == 1 else torch.contiguous_format
        weight = autocast(conv.weight, layout)
        unbiased = to_tokens([F.conv2d(x, weight, padding=conv.padding) for x in levels])
        return unbiased.add_(conv.bias)


def _offset_and_mask(predicted: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    taps = predicted.shape[dim] // 3
    offset, logits = predicted.split([2 * taps, taps], dim)
    return offset, logits.sigmoid()
