"""Deformable convolution as ONNX's own `DeformConv`, which opset 19 added."""

import traceback

import torch
from torch import Tensor

from unihead_ops._core.tensors import cast
from unihead_ops.ops.deform_conv import reference

_FIRST_OPSET = 19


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
    """Records the node in the graph that `torch.onnx.export` is tracing. Computes nothing.

    For an opset that lacks the node, it records the eager form's gathers and product instead.
    """
    if (_requested_opset() or _FIRST_OPSET) < _FIRST_OPSET:
        return reference.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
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
        version=_FIRST_OPSET,
    )
    return cast(output, input.dtype)


def _requested_opset() -> int | None:
    """The `opset_version` of the running `torch.onnx.export`, if it was given one.

    The exporter neither tells traced code its opset nor checks a node against it, so this reads
    the argument from the call stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.onnx", "export"):
            return frame.f_locals.get("opset_version")
    return None
