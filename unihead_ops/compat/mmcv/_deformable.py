"""The deformable functions of `mmcv._ext`, on our operators.

The signatures are those that `mmcv.ops` calls. It hands over zeroed tensors to fill, and scratch
buffers and settings that our operators do not need.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops._core.tensors import cast
from unihead_ops.compat._layout import row_major
from unihead_ops.compat._passes import (
    Window,
    attention_gradients,
    attention_output,
    conv_gradients,
    conv_output,
)
from unihead_ops.ops.deform_conv import deform_conv2d
from unihead_ops.ops.deform_conv.geometry import output_sizes

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
]


def flat_prefix(maps: Tensor, size: Sequence[int]) -> Tensor:
    """An offset or a mask as mmcv's modulated convolution reads it, for an output of `size`.

    mmcv never looks at its height and width, but takes each image's first elements. DyHead relies
    on that, passing maps larger than the output. Our operator refuses any other misfit.
    """
    height, width = size
    if maps.ndim != 4 or maps.shape[2] * maps.shape[3] <= height * width:
        return maps
    channels = maps.shape[1]
    return maps.flatten(1)[:, : channels * height * width].unflatten(1, (channels, height, width))


def convolve(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
) -> Tensor:
    """What mmcv's autograd functions compute, with our own gradients."""
    if mask is not None:
        size = output_sizes(input.shape[2:], weight.shape[2:], *window)
        offset, mask = flat_prefix(offset, size), flat_prefix(mask, size)
    weight, bias = cast(weight, input.dtype), cast(bias, input.dtype)
    return row_major(deform_conv2d(input, offset, weight, bias, *window, mask))


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    *_scratch: Tensor,
    **settings: int,
) -> None:
    output.copy_(conv_output(input, offset, None, weight, None, _v1_window(settings)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *_scratch: Tensor,
    **settings: int,
) -> None:
    window, needs = _v1_window(settings), [True, True, False, False]
    gradients = conv_gradients(grad_output, input, offset, None, weight, window, needs)
    _fill([grad_input, grad_offset], gradients)


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *_scratch: Tensor,
    scale: float,
    **settings: int,
) -> None:
    # The weight is not given. Its gradient depends only on its shape, which `grad_weight` has.
    window, needs = _v1_window(settings), [False, False, False, True]
    (gradient,) = conv_gradients(grad_output, input, offset, None, grad_weight, window, needs)
    grad_weight.add_(gradient, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    _columns: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    offset, mask = (flat_prefix(maps, output.shape[2:]) for maps in (offset, mask))
    window = _v2_window(settings)
    output.copy_(conv_output(input, offset, mask, weight, bias if with_bias else None, window))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    _bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    _columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    offset, mask = (flat_prefix(maps, grad_output.shape[2:]) for maps in (offset, mask))
    window = _v2_window(settings)
    gradients = conv_gradients(grad_output, input, offset, mask, weight, window, [True] * 4)
    _fill([grad_input, grad_offset, grad_mask, grad_weight], gradients)
    if with_bias:
        grad_bias.copy_(grad_output.sum((0, 2, 3)))


ms_deform_attn_forward = attention_output


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *gradients: Tensor,
    im2col_step: int,
) -> None:
    _fill(gradients, attention_gradients(grad_output, value, shapes, starts, locations, weights))


def _v1_window(settings: dict[str, int]) -> Window:
    stride, padding, dilation = (
        (settings[f"{name}H"], settings[f"{name}W"]) for name in ("d", "pad", "dilation")
    )
    return stride, padding, dilation


def _v2_window(settings: dict[str, int]) -> Window:
    stride, padding, dilation = (
        (settings[f"{name}_h"], settings[f"{name}_w"]) for name in ("stride", "pad", "dilation")
    )
    return stride, padding, dilation


def _fill(buffers: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer.shape != gradient.shape:  # Only a flat prefix of this tensor was read.
            unread = buffer.shape[1:].numel() - gradient.shape[1:].numel()
            gradient = torch.nn.functional.pad(gradient.flatten(1), (0, unread)).view(buffer.shape)
        buffer.copy_(gradient)
