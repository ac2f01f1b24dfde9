"""The public function, and the operator that carries it out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Kernels, exporting_to_onnx
from unihead_ops._core.autograd import Formula
from unihead_ops._core.examples import Draw
from unihead_ops._core.levels import to_levels, to_tokens
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.tensors import autocast
from unihead_ops.ops.deform_conv import onnx, reference
from unihead_ops.ops.deform_conv.call import (
    BackwardCall,
    Call,
    as_window,
    backward_outputs,
    check,
    outputs,
)
from unihead_ops.ops.deform_conv.geometry import IntPair, output_sizes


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
    input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    window = map(list, as_window(stride, padding, dilation))
    call = input, offset, mask, weight, bias, [], *window, not _is_channels_last(input)
    return OPERATOR(Call._make(call))


def _is_channels_last(input: Tensor) -> bool:
    """The operator's check refuses what is no map."""
    if not isinstance(input, Tensor) or input.ndim != 4:
        return False
    return input.stride(1) == 1 and input.shape[1] > 1 and input.stride(3) > 1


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
    """All levels of a pyramid in one launch. Maps are tokens."""
    layout = torch.channels_last if input.is_cuda else None  # As those kernels read it.
    input, weight, bias = autocast(input), autocast(weight, layout), autocast(bias)
    window = list(stride), list(padding), list(dilation)
    return OPERATOR(Call(input, offset, mask, weight, bias, sizes, *window, False))


def _level_by_level(convolve: Callable[..., Tensor], call: Call) -> Tensor:
    window = call.stride, call.padding, call.dilation
    if not call.sizes:
        output = convolve(call.input, call.offset, call.weight, call.bias, *window, call.mask)
        return (
            output if call.channels_first else output.contiguous(memory_format=torch.channels_last)
        )
    sizes = output_sizes(call.sizes, call.weight.shape[2:], *window)
    offsets = to_levels(call.offset, sizes)
    masks = [None] * len(offsets) if call.mask is None else to_levels(call.mask, sizes)
    levels = [
        convolve(input, offset, call.weight, call.bias, *window, mask)
        for input, offset, mask in zip(
            to_levels(call.input, call.sizes), offsets, masks, strict=True
        )
    ]
    return to_tokens(levels) if call.channels_first else to_tokens(levels).contiguous()


def _reference(call: Call) -> Tensor:
    return _level_by_level(
        onnx.deform_conv2d if exporting_to_onnx() else reference.deform_conv2d, call
    )


def _example(draw: Draw) -> Call:
    channels, maps = draw.channels, (draw.batch, draw.pixels)
    return Call(
        input=draw.tokens(channels),
        offset=draw.batched(draw.between_pixels(*maps, 18)),
        mask=draw.batched(draw.normal(*maps, 9).sigmoid()),
        weight=draw.weight(channels, channels, 3, 3, inputs=9 * channels),
        bias=draw.weight(channels),
        sizes=draw.sizes,
        stride=[1, 1],
        padding=[1, 1],
        dilation=[1, 1],
        channels_first=False,
    )


def _nchw_example(draw: Draw) -> Call:
    """As a drop-in is called: on one contiguous map."""
    call, sizes = _example(replace(draw, sizes=draw.sizes[:2])), draw.sizes[:2]
    maps = [
        to_levels(x, sizes)[0].detach().contiguous().requires_grad_()
        for x in (call.input, call.offset)
    ]
    return call._replace(input=maps[0], offset=maps[1], mask=None, sizes=[], channels_first=True)


def _gradients(needs: Any, grad_output: Tensor, **saved: Any) -> dict[str, Tensor]:
    gradients = OPERATOR.flagged_gradients(needs, grad_output=grad_output, **saved)
    if needs.bias:
        gradients["bias"] = grad_output.sum((0, 1) if saved["sizes"] else (0, 2, 3))
    return gradients


def _flops(call: Call | BackwardCall) -> int:
    """Those of the plain convolution. Sampling is not counted, as it is not in the reference."""
    pixels = call.offset.shape[1] if call.sizes else call.offset.shape[2] * call.offset.shape[3]
    return 2 * call.offset.shape[0] * pixels * call.weight.numel()


OPERATOR: Operator = Operator(
    name="deform_conv",
    title="deform_conv2d",
    package=__package__,
    arguments=Call,
    check=check,
    outputs=outputs,
    reference=_reference,
    onnx=partial(_level_by_level, onnx.deform_conv2d),
    examples=[_example, _nchw_example],
    flops=_flops,
    implementations=[Kernels("cpu"), Kernels("cuda")],
    is_empty=lambda call: call.input.shape[0] == 0,
    backward=Backward(
        arguments=BackwardCall,
        gradients=("input", "offset", "mask", "weight"),
        outputs=backward_outputs,
        flops=lambda call: _flops(call) * (any(call.needs[:3]) + call.needs[3]),
    ),
    formula=Formula(BackwardCall._fields, _gradients),
)
