"""The arguments of DCNv3, their checks, and the output's shape."""

from numbers import Real
from typing import NamedTuple

from torch import SymFloat, Tensor

from unihead_ops._core.checks import (
    MAX_MAP_SIDE,
    check_floats,
    check_given,
    check_map_size,
    check_shape,
)
from unihead_ops._core.passes import Allocate
from unihead_ops.ops.deform_conv.geometry import IntPair, as_pair, output_sizes


class Call(NamedTuple):
    """As for `dcnv3`, with each of the window's arguments as `[h, w]`."""

    input: Tensor
    offset: Tensor
    mask: Tensor
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    offset_scale: float
    remove_center: bool


class BackwardCall(NamedTuple):
    grad_output: Tensor
    input: Tensor
    offset: Tensor
    mask: Tensor
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    offset_scale: float
    remove_center: bool
    needs: list[bool]


def as_call(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: IntPair,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
    offset_scale: float,
    remove_center: bool,
) -> Call:
    if not isinstance(offset_scale, (Real, SymFloat)):
        raise TypeError(f"offset_scale is {offset_scale!r}; expected a number")
    window = _pairs(kernel_size, stride, padding, dilation)
    return Call(input, offset, mask, *window, float(offset_scale), bool(remove_center))


def count_taps(call: Call | BackwardCall) -> int:
    return call.kernel_size[0] * call.kernel_size[1] - call.remove_center


def outputs(call: Call, allocate: Allocate) -> Tensor:
    return allocate(call.input, (*call.mask.shape[:3], call.input.shape[3]))


def check(call: Call) -> None:
    input, offset, mask = call[:3]
    check_given(offset=offset, mask=mask)
    check_floats(input=input, offset=offset, mask=mask)
    check_shape("input", input, ("batch", "height", "width", "channels"))
    _check_window(call)
    batch, height, width, channels = input.shape
    size = output_sizes([height, width], *call[3:7])
    check_map_size("input", height, width)
    check_map_size("the output", *size)

    taps = count_taps(call)
    check_shape("mask", mask, (batch, *size, f"groups·{taps}"))
    groups = mask.shape[3] // taps
    if groups == 0 or mask.shape[3] % taps or channels % groups:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected {taps} channels for each group, "
            f"and a number of groups that divides the input's {channels} channels"
        )
    check_shape("offset", offset, (batch, *size, 2 * groups * taps))


def _check_window(call: Call) -> None:
    kernel, stride, padding, dilation = _pairs(*call[3:7])
    if call.remove_center and (kernel[0] != kernel[1] or kernel[0] % 2 == 0 or kernel[0] == 1):
        raise ValueError(
            f"kernel_size is {tuple(kernel)}; expected an odd square of 3 or more, "
            "since remove_center is set"
        )
    # The kernels work out a tap's place in 32-bit integers.
    spans = [kernel[0] * dilation[0], kernel[1] * dilation[1], kernel[0] * kernel[1]]
    if max(*spans, *stride, *padding) > MAX_MAP_SIDE:
        raise ValueError(
            f"kernel_size, stride, padding and dilation are {kernel, stride, padding, dilation}; "
            f"expected a window, a stride and a padding of at most {MAX_MAP_SIDE:,} pixels"
        )


def _pairs(
    kernel_size: IntPair, stride: IntPair, padding: IntPair, dilation: IntPair
) -> tuple[list[int], list[int], list[int], list[int]]:
    return (
        [*as_pair("kernel_size", kernel_size, 1)],
        [*as_pair("stride", stride, 1)],
        [*as_pair("padding", padding, 0)],
        [*as_pair("dilation", dilation, 1)],
    )
