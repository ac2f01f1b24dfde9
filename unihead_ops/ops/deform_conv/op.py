"""The public function, and the custom operators on tokens that carry it out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import backend_for, exporting_to_onnx, runs_fused
from unihead_ops.ops._autograd import (
    fake_gradients,
    finish_gradients,
    refuse_double_backward,
    spread_gradients,
)
from unihead_ops.ops._buffers import new_result
from unihead_ops.ops._levels import to_levels, to_tokens
from unihead_ops.ops._tensors import autocast
from unihead_ops.ops.deform_conv import cpu, cuda, onnx, reference
from unihead_ops.ops.deform_conv.checks import as_window, check_arguments, check_deform_conv
from unihead_ops.ops.deform_conv.geometry import Geometry, IntPair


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
    """Deformable convolution, with the signature of `torchvision.ops.deform_conv2d`.

    The number of groups, and of offset groups `G`, follows from the shapes.

    Args:
        input: `(B, C, H, W)`.
        offset: `(B, 2·G·kh·kw, H_out, W_out)`: a `(dy, dx)` in pixels for each tap, in row order.
        weight: `(C_out, C / groups, kh, kw)`.
        bias: `(C_out,)`.
        stride, padding, dilation: As for a plain convolution.
        mask: `(B, G·kh·kw, H_out, W_out)`: a factor for each tap. Without it, this is DCNv1.

    Returns:
        `(B, C_out, H_out, W_out)`, in the type and memory format of `input`.
    """
    stride, padding, dilation = as_window(stride, padding, dilation)
    input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    check_arguments(input, offset, weight, bias, stride, padding, dilation, mask)
    if exporting_to_onnx() and not torch.jit.is_tracing():
        return onnx.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    channels_last = input.shape[1] > 1 and input.stride(1) == 1 and input.stride(3) > 1
    if not runs_fused(input, needs="cuda"):
        output = reference.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask
        )
        return output.contiguous(memory_format=torch.channels_last) if channels_last else output

    tokens = _forward(
        to_tokens([input]),
        to_tokens([offset]),
        None if mask is None else to_tokens([mask]),
        weight,
        bias,
        list(input.shape[2:]),
        list(stride),
        list(padding),
        list(dilation),
        not channels_last,
    )
    return to_levels(tokens, offset.shape[2:])[0]


def deform_conv_levels(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    sizes: list[int],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> Tensor:
    """All levels in one launch, for callers that have asked `runs_fused`. Maps are tokens."""
    input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    window = list(stride), list(padding), list(dilation)
    return _forward(input, offset, mask, weight, bias, sizes, *window, False)


def _new_output(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    channels_first: bool,
    allocate: Callable[..., Tensor] = Tensor.new_empty,
) -> Tensor:
    batch, pixels, channels = input.shape[0], offset.shape[1], weight.shape[0]
    strides = (1, pixels) if channels_first else (channels, 1)
    output = allocate(input, (batch, pixels, channels))
    return output.as_strided_(output.shape, (pixels * channels, *strides))


@torch.library.custom_op("unihead_ops::deform_conv", mutates_args=())
def _forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    sizes: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    channels_first: bool,
) -> Tensor:
    check_deform_conv(
        input, offset, mask, weight, bias, sizes, stride, padding, dilation, channels_first
    )
    output = _new_output(input, offset, weight, channels_first, new_result)
    if output.numel() > 0:
        geometry = Geometry.of(input, offset, weight, sizes, stride, padding, dilation)
        backend = backend_for(input)
        device = cuda if backend.is_gpu else cpu
        device.forward(backend, geometry, input, offset, mask, weight, bias, output)
    return output


@torch.library.custom_op("unihead_ops::deform_conv_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    sizes: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    needs: list[bool],
) -> list[Tensor]:
    inputs = input, offset, mask, weight
    if grad_output.numel() == 0:
        return [gradient.zero_() for gradient in fake_gradients(inputs, needs)]
    geometry = Geometry.of(input, offset, weight, sizes, stride, padding, dilation)
    backend = backend_for(input)
    device = cuda if backend.is_gpu else cpu
    return finish_gradients(device.backward(backend, geometry, grad_output, *inputs, needs), inputs)


@_forward.register_fake
def _fake_forward(input: Tensor, offset: Tensor, mask: Any, weight: Tensor, *rest: Any) -> Tensor:
    check_deform_conv(input, offset, mask, weight, *rest)
    return _new_output(input, offset, weight, channels_first=rest[-1])


@_backward.register_fake
def _fake_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:4], needs=arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.window = inputs[5:9]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *needs, needs_bias = ctx.needs_input_grad[:5]
    gradients = _backward(grad_output, *ctx.saved_tensors, *ctx.window, needs) if any(needs) else []
    grad_bias = grad_output.sum((0, 1)) if needs_bias else None
    return *spread_gradients(gradients, needs), grad_bias, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.deform_conv)
def _forward_flops(
    input: Any, offset: torch.Size, mask: Any, weight: torch.Size, *_: Any, **__: Any
) -> int:
    """Those of the plain convolution. Sampling is not counted, as it is not in the eager form."""
    return 2 * offset[0] * offset[1] * weight[0] * weight[1] * weight[2] * weight[3]


@register_flop_formula(torch.ops.unihead_ops.deform_conv_backward)
def _backward_flops(grad_output: Any, *arguments: Any, **_: Any) -> int:
    *needs_data, needs_weight = arguments[-1]
    return _forward_flops(*arguments) * (any(needs_data) + needs_weight)
