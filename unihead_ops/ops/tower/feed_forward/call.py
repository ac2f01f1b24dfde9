"""The arguments of the feed-forward block, their checks, and the results' shapes."""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_not_empty,
    check_same_type,
    check_shape,
)
from unihead_ops._core.passes import Allocate, new_meta
from unihead_ops._core.tensors import wide_type


class Layers(NamedTuple):
    expand: Tensor  # (streams, hidden, channels)
    expand_bias: Tensor
    reduce: Tensor  # (streams, channels, hidden)
    reduce_bias: Tensor


class Kept(NamedTuple):
    """For the backward pass, which works out the GELU again as it goes back through it."""

    normal: Tensor
    inverse_deviation: Tensor  # (rows, streams)
    expanded: Tensor  # (streams, rows, hidden), before the bias


class Call(NamedTuple):
    input: Tensor  # (rows, streams, channels)
    branch: Tensor
    expand: Tensor
    expand_bias: Tensor
    reduce: Tensor
    reduce_bias: Tensor
    eps: float
    keep: bool


class BackwardCall(NamedTuple):
    grad_output: Tensor
    kept: list[Tensor]
    layers: list[Tensor]
    needs: list[bool]  # For the sum of `input` and `branch`, and for each of `layers`.


def outputs(call: Call, allocate: Allocate) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what is `Kept`, which has no rows without `keep`."""
    return allocate(call.input, call.input.shape), *new_kept(call, allocate)


def new_kept(call: Call, allocate: Allocate) -> Kept:
    input, (streams, hidden, channels) = call.input, call.expand.shape
    rows = input.shape[0] if call.keep else 0
    return Kept(
        allocate(input, (rows, streams, channels)),
        allocate(input, (rows, streams), wide_type(input)),
        allocate(input, (streams, rows, hidden)),
    )


def backward_outputs(call: BackwardCall, allocate: Allocate) -> list[Tensor]:
    inputs = zip([call.grad_output, *call.layers], call.needs, strict=True)
    return [allocate(input, input.shape) for input, is_needed in inputs if is_needed]


def check_backward(call: BackwardCall) -> None:
    forward = Call._make((call.grad_output, call.grad_output, *call.layers, 0.0, True))
    check(forward)
    for name, kept, like in zip(Kept._fields, call.kept, new_kept(forward, new_meta), strict=True):
        check_floats(grad_output=call.grad_output, **{name: kept})
        check_same_type(**{"what the forward pass kept": like, name: kept})
        check_shape(name, kept, like.shape)


def check(call: Call) -> None:
    input, branch, expand, expand_bias, reduce, reduce_bias, _, _ = call
    operands = {"branch": branch, "expand": expand, "reduce": reduce, "reduce_bias": reduce_bias}
    check_given(**operands, expand_bias=expand_bias)
    check_floats(input=input, **operands, expand_bias=expand_bias)
    check_same_type(input=input, **operands)
    check_shape("input", input, ("rows", "streams", "channels"))
    _, streams, channels = input.shape
    check_shape("branch", branch, input.shape)
    check_shape("expand", expand, (streams, "hidden", channels))
    check_not_empty("expand", expand)
    hidden = expand.shape[1]
    check_shape("expand_bias", expand_bias, (streams, hidden))
    check_shape("reduce", reduce, (streams, channels, hidden))
    check_shape("reduce_bias", reduce_bias, (streams, channels))
