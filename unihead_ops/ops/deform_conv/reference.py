"""Deformable convolution in plain PyTorch."""

import torch
from torch import Tensor

from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.deform_conv.geometry import IntPair, as_pair


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = (1, 1),
    padding: IntPair = (0, 0),
    dilation: IntPair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """The eager form of `unihead_ops.deform_conv2d`: sample every tap, then multiply."""
    stride, dilation = as_pair("stride", stride, 1), as_pair("dilation", dilation, 1)
    padding = as_pair("padding", padding, 0)
    batch, channels = input.shape[:2]
    out_channels, group_channels, kernel_h, kernel_w = weight.shape
    out_h, out_w = offset.shape[2:]
    groups, taps = channels // group_channels, kernel_h * kernel_w
    offset_groups = offset.shape[1] // (2 * taps)

    def grid(axis: int, kernel_size: int, out_size: int) -> Tensor:
        taps = torch.arange(kernel_size, device=input.device) * dilation[axis]
        origins = torch.arange(out_size, device=input.device) * stride[axis] - padding[axis]
        return taps[:, None] + origins

    offset = offset.to(wide_type(input)).unflatten(1, (offset_groups, kernel_h, kernel_w, 2))
    y = offset[:, :, :, :, 0] + grid(0, kernel_h, out_h)[:, None, :, None]
    x = offset[:, :, :, :, 1] + grid(1, kernel_w, out_w)[None, :, None, :]
    gain = 1.0 if mask is None else mask.unflatten(1, (offset_groups, taps)).flatten(2)
    maps = input.unflatten(1, (offset_groups, channels // offset_groups))
    samples = _sample(maps, y.flatten(2), x.flatten(2), gain)

    columns = samples.reshape(batch, groups, group_channels * taps, out_h * out_w)
    output = weight.reshape(groups, out_channels // groups, group_channels * taps) @ columns
    output = output.reshape(batch, out_channels, out_h, out_w)
    return output if bias is None else output + bias.to(output.dtype)[:, None, None]


def _sample(maps: Tensor, y: Tensor, x: Tensor, gain: Tensor | float) -> Tensor:
    """Bilinear samples `(B, G, C, N)` of maps `(B, G, C, H, W)` at pixel positions `(B, G, N)`.

    `grid_sample` would round whole pixels to either side, and their derivative with them.
    """
    height, width = maps.shape[3:]
    # Off the map, a sample moves to the top left of a border of zeros. NaN stays NaN.
    off_map = ((y <= -1) | (y >= height) | (x <= -1) | (x >= width)) & ~(y.isnan() | x.isnan())
    y, x = y.masked_fill(off_map, -2), x.masked_fill(off_map, -2)
    top, left = y.detach().floor(), x.detach().floor()
    down, right = y - top, x - left

    pixels = torch.nn.functional.pad(maps, (2, 1, 2, 1)).flatten(3)
    row = top.nan_to_num(-2).clamp(-2, height - 1).long() + 2
    column = left.nan_to_num(-2).clamp(-2, width - 1).long() + 2

    def corner(dy: int, dx: int, share: Tensor) -> Tensor:
        index = ((row + dy) * (width + 3) + column + dx)[:, :, None]
        values = pixels.gather(3, index.expand(-1, -1, maps.shape[2], -1))
        return values * (share * gain).to(maps.dtype)[:, :, None]

    return (
        corner(0, 0, (1 - down) * (1 - right))
        + corner(0, 1, (1 - down) * right)
        + corner(1, 0, down * (1 - right))
        + corner(1, 1, down * right)
    )
