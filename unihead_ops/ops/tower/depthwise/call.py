"""The arguments of one link of a depthwise chain, their checks, and the results' shapes."""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_not_empty,
    check_same_type,
    check_shape,
    check_tokens,
)
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import wide_type

OTHER_SUMS = 5  # Beside the taps': for the bias, the scale, the shift and the two moments.


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor
    moments: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    running: Tensor | None
    sizes: list[int]
    gelu: bool
    momentum: float
    eps: float


class BackwardCall(NamedTuple):
    grad_output: Tensor
    grad_output_moments: Tensor | None
    output_moments: Tensor
    input: Tensor
    weight: Tensor
    bias: Tensor
    moments: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    sizes: list[int]
    gelu: bool


def outputs(call: Call, allocate: Allocate) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its moments and the new running values, which are empty without `running`."""
    input, channels, real = call.input, call.weight.shape[0], wide_type(call.input)
    measured = 0 if call.running is None else channels
    return (
        allocate(input, (*input.shape[:2], channels)),
        allocate(input, (2, len(call.sizes) // 2, measured), real),
        allocate(input, (2, measured), real),
    )


def backward_outputs(call: BackwardCall, allocate: Allocate) -> tuple[Tensor, Tensor]:
    """The input's gradient, and all the others in one flat tensor, cut as `gradient_rows` says."""
    input, size = call.input, sum(gradient_rows(call)) * call.weight.shape[0]
    return allocate(input, input.shape), allocate(input, (size,), wide_type(input))


def gradient_rows(call: BackwardCall) -> tuple[int, ...]:
    """How many values a channel has in the weight, bias, scale, shift and moments."""
    return call.weight.shape[-1] ** 2, 1, 1, 1, len(call.sizes)


def check_backward(call: BackwardCall) -> None:
    check(Call._make((*call[3:9], None, call.sizes, call.gelu, 0.0, 0.0)))
    input, channels = call.input, call.weight.shape[0]
    check_floats(input=input, grad_output=call.grad_output)
    check_same_type(input=input, grad_output=call.grad_output)
    check_shape("grad_output", call.grad_output, (*input.shape[:2], channels))
    if call.grad_output_moments is not None:
        for name in ("output_moments", "grad_output_moments"):
            check_floats(input=input, **{name: getattr(call, name)})
            check_shape(name, getattr(call, name), (2, len(call.sizes) // 2, channels))


def check(call: Call) -> None:
    input, weight, bias, moments, scale, shift, running, sizes, gelu, _, _ = call
    vectors = {"bias": bias, "scale": scale, "shift": shift}
    check_given(weight=weight, bias=bias)
    check_floats(input=input, weight=weight, moments=moments, running=running, **vectors)
    check_tokens("input", input, sizes, "channels")
    check_not_empty("input", input, from_axis=1)
    check_shape("weight", weight, ("channels", 1, "height", "width"))

    copies = max(1, weight.shape[0] // input.shape[2])
    channels, side = copies * input.shape[2], 1 if weight.shape[3] == 1 else 3
    check_shape("weight", weight, (channels, 1, side, side))
    check_shape("moments", moments, (2, len(sizes) // 2, channels))
    check_shape("running", running, (2, channels))
    for name, vector in vectors.items():
        check_shape(name, vector, (channels,))
    if (scale is None) != (shift is None):
        raise ValueError("one of scale and shift is None; expected both or neither")
    if running is not None:
        _check_measurable(input, sizes, gelu)


def _check_measurable(input: Tensor, sizes: list[int], gelu: bool) -> None:
    if not gelu:
        raise ValueError("running needs gelu=True: only a GELU's output can be measured")
    check_not_empty("input", input)
    if any(side == 0 for side in sizes):
        raise ValueError(f"sizes is {sizes}; expected no empty level, since running is given")
