"""The arguments of deformable convolution, their checks, and the output's shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_map_size,
    check_same_type,
    check_shape,
    check_tokens,
)
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.levels import level_shapes, to_tokens
from unihead_ops._core.passes import Allocate, new_meta
from unihead_ops._core.signatures import remembered
from unihead_ops.ops.deform_conv.geometry import IntPair, as_pair, output_sizes

Window = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]  # Stride, padding and dilation.


class Call(NamedTuple):
    """Maps are `(B, S, channels)` tokens, or without `sizes` NCHW. They may have any strides."""

    input: Tensor
    offset: Tensor
    mask: Tensor | None
    weight: Tensor
    bias: Tensor | None
    sizes: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    channels_first: bool  # The output's layout in memory.


class BackwardCall(NamedTuple):
    grad_output: Tensor
    input: Tensor
    offset: Tensor
    mask: Tensor | None
    weight: Tensor
    sizes: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    needs: list[bool]


AnyCall = TypeVar("AnyCall", Call, BackwardCall)


def outputs(call: Call, allocate: Allocate) -> Tensor:
    batch, channels = call.input.shape[0], call.weight.shape[0]
    if not call.sizes:
        shape = batch, channels, *call.offset.shape[2:]
        return (
            allocate(call.input, shape)
            if call.channels_first
            else _channels_last(call.input, shape, allocate)
        )
    pixels = call.offset.shape[1]
    output = allocate(call.input, (batch, pixels, channels))
    if not call.channels_first:
        return output
    return output.as_strided_(output.shape, (pixels * channels, 1, pixels))


def backward_outputs(call: BackwardCall, allocate: Allocate) -> list[Tensor]:
    """The gradients that are needed. Those of maps have each pixel's channels side by side."""
    inputs = zip(call[1:5], call.needs, [not call.sizes] * 3 + [False], strict=True)
    return [
        _channels_last(x, x.shape, allocate) if is_map else allocate(x, x.shape)
        for x, is_needed, is_map in inputs
        if is_needed and x is not None
    ]


def _channels_last(like: Tensor, shape: Sequence[int], allocate: Allocate) -> Tensor:
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return allocate(like, shape).as_strided_(shape, strides)


def on_tokens(call: AnyCall) -> AnyCall:
    """The call as the kernels take it."""
    if call.sizes:
        return call
    names = [
        name
        for name in ("grad_output", "input", "offset", "mask")
        if getattr(call, name, None) is not None
    ]
    maps: dict[str, Any] = {name: to_tokens([getattr(call, name)]) for name in names}
    return call._replace(sizes=list(call.input.shape[2:]), **maps)


def as_tokens(call: Call, output: Tensor) -> Tensor:
    return output if call.sizes else to_tokens([output])


def as_given(call: BackwardCall, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients of `on_tokens(call)`, as `backward_outputs` promises them."""
    found = finish_gradients(gradients, call[1:5])
    if call.sizes:
        return found
    likes = backward_outputs(call, new_meta)
    return [x.as_strided(like.shape, like.stride()) for x, like in zip(found, likes, strict=True)]


def check_maps(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
    mask: Tensor | None,
) -> None:
    window = as_window(stride, padding, dilation)
    check_given(offset=offset, weight=weight)
    check_floats(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    check_shape("input", input, ("batch", "channels", "height", "width"))
    check_shape("offset", offset, ("batch", "2 · offset groups · taps", "height", "width"))
    batch, channels, height, width = input.shape
    _check_weights(input, weight, bias, channels)
    out_h, out_w = _checked_output_shape(height, width, weight, *window)
    samples = _checked_samples(offset.shape[1], weight, channels)
    check_shape("offset", offset, (batch, 2 * samples, out_h, out_w))
    check_shape("mask", mask, (batch, samples, out_h, out_w))


def check(call: Call) -> None:
    input, offset, mask, weight, bias, sizes, stride, padding, dilation, _ = call
    if not sizes:
        check_maps(input, offset, weight, bias, stride, padding, dilation, mask)
        return
    check_given(offset=offset, weight=weight)
    check_floats(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    check_tokens("input", input, sizes, "channels")
    check_shape("offset", offset, ("batch", "pixels", "2 · offset groups · taps"))
    batch, _, channels = input.shape
    _check_weights(input, weight, bias, channels)
    window = as_window(stride, padding, dilation)
    outputs = [_checked_output_shape(h, w, weight, *window) for h, w in level_shapes(sizes)]
    pixels = sum(height * width for height, width in outputs)
    samples = _checked_samples(offset.shape[2], weight, channels)
    check_shape("offset", offset, (batch, pixels, 2 * samples))
    check_shape("mask", mask, (batch, pixels, samples))


@remembered
def as_window(stride: IntPair, padding: IntPair, dilation: IntPair) -> Window:
    return (
        as_pair("stride", stride, 1),
        as_pair("padding", padding, 0),
        as_pair("dilation", dilation, 1),
    )


def _checked_output_shape(
    height: int,
    width: int,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, int]:
    check_map_size("input", height, width)
    kernel_h, kernel_w = weight.shape[2:]
    out_h, out_w = output_sizes((height, width), (kernel_h, kernel_w), stride, padding, dilation)
    if out_h < 1 or out_w < 1:
        raise ValueError(
            f"input is {height}×{width} with padding {padding}; expected it to be at least as "
            f"large as the {kernel_h}×{kernel_w} kernel with dilation {dilation}"
        )
    check_map_size("the output", out_h, out_w)
    return out_h, out_w


def _checked_samples(offset_channels: int, weight: Tensor, channels: int) -> int:
    """How many samples an output pixel has: one for each tap of each offset group."""
    taps = weight.shape[2] * weight.shape[3]
    offset_groups = offset_channels // (2 * taps)
    if offset_groups == 0 or offset_channels % (2 * taps) != 0 or channels % offset_groups != 0:
        raise ValueError(
            f"offset has {offset_channels} channels; expected {2 * taps} for each offset group, "
            f"and a number of groups that divides the input's {channels} channels"
        )
    return offset_groups * taps


def _check_weights(input: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> None:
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
