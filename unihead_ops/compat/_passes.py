"""The operators' forward and backward passes as separate plain functions.

Foreign libraries wrap a compiled extension in their own `autograd.Function`. It saves the inputs,
and later calls the extension's backward pass on them, with no graph from the forward pass. Both
passes must see the same types, so autocast is off here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unihead_ops._core.checks import check_floats, check_shape
from unihead_ops._core.gradients import recomputed_gradients
from unihead_ops.ops.dcnv3 import call as dcnv3_call
from unihead_ops.ops.dcnv3 import op as dcnv3
from unihead_ops.ops.deform_attn import ms_deform_attn
from unihead_ops.ops.deform_attn import op as attention
from unihead_ops.ops.deform_attn.call import check_even_samples
from unihead_ops.ops.deform_conv import deform_conv2d
from unihead_ops.ops.deform_conv import op as convolution
from unihead_ops.ops.deform_conv.call import Window, check_maps


def conv_output(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return deform_conv2d(input, offset, weight, bias, *window, mask)


def conv_gradients(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    window: Window,
    needs: list[bool],
) -> list[Tensor]:
    """Of the gradients for `input`, `offset`, `mask` and `weight`, those that `needs` flags."""
    check_maps(input, offset, weight, None, *window, mask)
    _check_gradient(grad_output, input, (len(input), len(weight), *offset.shape[2:]))
    if not convolution.OPERATOR.fuses(input):

        def forward(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor) -> Tensor:
            return conv_output(input, offset, mask, weight, None, window)

        return recomputed_gradients(forward, [input, offset, mask, weight], needs, grad_output)

    tensors = grad_output.to(input.dtype), input, offset, mask, weight
    return torch.ops.unihead_ops.deform_conv_backward(*tensors, [], *window, needs)


def attention_output(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int | None = None,
) -> Tensor:
    with torch.autocast(value.device.type, enabled=False):
        return ms_deform_attn(value, shapes, starts, locations, weights)


def attention_gradients(
    grad_output: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
) -> list[Tensor]:
    """The gradients for `value`, `locations` and `weights`."""
    check_even_samples(value, shapes, starts, locations, weights)
    call = attention.as_call(value, shapes, starts, locations, weights, [])
    _check_gradient(grad_output, value, (*locations.shape[:2], value.shape[2] * value.shape[3]))
    needs = [True] * 3
    if attention.OPERATOR.choose(call)[0] is None:

        def forward(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
            return attention_output(value, shapes, starts, locations, weights)

        gradients = recomputed_gradients(forward, [value, locations, weights], needs, grad_output)
        return [gradient.contiguous() for gradient in gradients]

    return torch.ops.unihead_ops.deform_attn_backward(grad_output.to(value.dtype), *call, needs)


def dcnv3_output(input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
    """The settings are those of InternImage's extension: see `_dcnv3_call`."""
    with torch.autocast(input.device.type, enabled=False):
        return dcnv3.OPERATOR(_dcnv3_call(input, offset, mask, *settings))


def dcnv3_gradients(
    grad_output: Tensor, input: Tensor, offset: Tensor, mask: Tensor, *settings: Any
) -> list[Tensor]:
    """The gradients for `input`, `offset` and `mask`."""
    call, needs = _dcnv3_call(input, offset, mask, *settings), [True] * 3
    dcnv3_call.check(call)
    _check_gradient(grad_output, input, (*mask.shape[:3], input.shape[3]))
    if dcnv3.OPERATOR.fuses(input):
        return torch.ops.unihead_ops.dcnv3_backward(grad_output.to(input.dtype), *call, needs)

    def forward(*tensors: Tensor) -> Tensor:
        return dcnv3_output(*tensors, *settings)

    gradients = recomputed_gradients(forward, [input, offset, mask], needs, grad_output)
    return [gradient.contiguous() for gradient in gradients]


def _dcnv3_call(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    group_channels: int,
    offset_scale: float,
    _im2col_step: int | None,
    remove_center: bool = False,
) -> dcnv3_call.Call:
    pixels, taps = ("batch", "height", "width"), kernel_h * kernel_w - bool(remove_center)
    check_shape("input", input, (*pixels, groups * group_channels))
    check_shape("mask", mask, (*pixels, groups * taps))
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return dcnv3_call.as_call(input, offset, mask, *window, offset_scale, remove_center)


def _check_gradient(grad_output: Tensor, input: Tensor, output_shape: Sequence[int]) -> None:
    check_floats(input=input, grad_output=grad_output)
    check_shape("grad_output", grad_output, output_shape)
