"""Argument checks for deformable convolution."""

from collections.abc import Sequence

from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_map_size,
    check_same_type,
    check_shape,
)
from unihead_ops.ops.deform_conv.geometry import output_sizes


def check_arguments(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    mask: Tensor | None,
) -> None:
    check_given(offset=offset, weight=weight)
    check_floats(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    check_shape("input", input, ("batch", "channels", "height", "width"))
    check_shape("offset", offset, ("batch", "2 · offset groups · taps", "height", "width"))
    check_weights(input, weight, bias, channels=input.shape[1])
    batch, channels, height, width = input.shape
    check_map_size("input", height, width)

    kernel_h, kernel_w = weight.shape[2:]
    out_h, out_w = output_sizes((height, width), (kernel_h, kernel_w), stride, padding, dilation)
    if out_h < 1 or out_w < 1:
        raise ValueError(
            f"input is {height}×{width} with padding {padding}; expected it to be at least as "
            f"large as the {kernel_h}×{kernel_w} kernel with dilation {dilation}"
        )
    check_map_size("the output", out_h, out_w)

    taps = kernel_h * kernel_w
    offset_groups = offset.shape[1] // (2 * taps)
    if offset_groups == 0 or offset.shape[1] % (2 * taps) != 0 or channels % offset_groups != 0:
        raise ValueError(
            f"offset has {offset.shape[1]} channels; expected {2 * taps} for each offset group, "
            f"and a number of groups that divides the input's {channels} channels"
        )
    check_shape("offset", offset, (batch, offset_groups * 2 * taps, out_h, out_w))
    check_shape("mask", mask, (batch, offset_groups * taps, out_h, out_w))


def check_weights(input: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> None:
    check_same_type(input=input, weight=weight, bias=bias)
    check_shape("weight", weight, ("out channels", "channels / groups", "height", "width"))
    out_channels, group_channels = weight.shape[:2]
    if weight.numel() == 0 or channels == 0 or channels % group_channels != 0:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; expected no empty axis, and a second axis "
            f"that divides the input's {channels} channels"
        )
    if out_channels % (channels // group_channels) != 0:
        raise ValueError(
            f"weight has {out_channels} output channels; expected a multiple of its "
            f"{channels // group_channels} groups"
        )
    check_shape("bias", bias, (out_channels,))
