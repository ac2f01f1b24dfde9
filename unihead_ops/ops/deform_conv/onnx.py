"""Deformable convolution as ONNX's own `DeformConv`, which opset 19 added."""

import torch
from torch import Tensor

from unihead_ops.ops._tensors import cast


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    mask: Tensor | None,
) -> Tensor:
    """Records the node in the graph that `torch.onnx.export` is tracing. Computes nothing."""
    out_channels, group_channels, kernel_h, kernel_w = map(int, weight.shape)
    # The node has one type for all its inputs, and positions must not lose precision.
    dtype = torch.promote_types(input.dtype, offset.dtype)
    output = torch.onnx.ops.symbolic(
        "DeformConv",
        [cast(tensor, dtype) for tensor in (input, weight, offset, bias, mask)],
        {
            "kernel_shape": [kernel_h, kernel_w],
            "strides": list(stride),
            "pads": [*padding, *padding],
            "dilations": list(dilation),
            "group": int(input.shape[1]) // group_channels,
            "offset_group": int(offset.shape[1]) // (2 * kernel_h * kernel_w),
        },
        dtype=dtype,
        shape=(input.shape[0], out_channels, *offset.shape[2:]),
        version=19,
    )
    return cast(output, input.dtype)
