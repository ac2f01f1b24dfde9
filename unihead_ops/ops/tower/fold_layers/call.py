"""The arguments of the folding, their checks, and the results' shapes.

A stack is some layers of one shape, which become one weight and one bias. A layer's weight counts
as a matrix `W` with a row for each output, and the flags below say what is done to it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import check_floats, check_not_empty, check_shape
from unihead_ops._core.passes import Allocate, new_meta
from unihead_ops._core.tensors import wide_type

BIASED = 1  # Each layer has a bias.
# Each follows a norm's `x · scale + shift`. That gives `W · scale`, and `bias + W shift`.
NORMED = 2
# Each is a BatchNorm in inference, which follows its own `(x - mean) / √(variance + eps)`.
RUNNING = 4
# With NORMED, for inputs whose channels have the mean CENTRE. A row's mean meets only that mean,
# so it is replaced by the one that gives the bias, and no bias is left.
CENTRED = 8
RESIDUAL = 16  # Each is a depthwise convolution that is added to its input: one more at the centre.
NARROW = 32  # The results have the features' type, not float32.
STACKED = 64  # The layers lie along a new first axis, not side by side along their own.

CENTRE = 0.25


class Call(NamedTuple):
    like: Tensor  # Gives the features' type and device.
    tensors: list[Tensor]  # Each layer's, in the order of `Member`, without those that it lacks.
    flags: list[int]  # For each stack, as are the next two.
    counts: list[int]
    eps: list[float]


class BackwardCall(NamedTuple):
    like: Tensor
    tensors: list[Tensor]
    flags: list[int]
    counts: list[int]
    eps: list[float]
    grad_layers: list[Tensor]


class Member(NamedTuple):
    """One layer. With RUNNING, `scale` and `shift` are the variance and the mean."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None


def gives_bias(flags: int) -> bool:
    return bool(flags & (BIASED | NORMED)) and not flags & CENTRED


def stacks_of(call: Call | BackwardCall, tensors: Sequence[Tensor]) -> Iterator[list[Member]]:
    """Groups `tensors`, which are the call's or their gradients."""
    at = 0
    for flags, count in zip(call.flags, call.counts, strict=True):
        biases, members = flags & BIASED, []
        width = _tensors_of_a_layer(flags)
        for first in range(at, at + count * width, width):
            weight, *rest = tensors[first : first + width]
            scale, shift = rest[biases:] or (None, None)
            members.append(Member(weight, rest[0] if biases else None, scale, shift))
        at += count * width
        yield members


def _tensors_of_a_layer(flags: int) -> int:
    return 1 + (flags & BIASED) + (2 if flags & (NORMED | RUNNING) else 0)


def outputs(call: Call, allocate: Allocate) -> list[Tensor]:
    """Each stack's weight, and its bias if it has one."""
    results, at, wide = [], 0, wide_type(call.like)
    for flags, count in zip(call.flags, call.counts, strict=True):
        rows, *rest = call.tensors[at].shape
        leading = (count, rows) if flags & STACKED else (count * rows,)
        dtype = None if flags & NARROW else wide
        results.append(allocate(call.like, (*leading, *rest), dtype))
        if gives_bias(flags):
            results.append(allocate(call.like, leading, dtype))
        at += count * _tensors_of_a_layer(flags)
    return results


def backward_outputs(call: BackwardCall, allocate: Allocate) -> list[Tensor]:
    """A gradient for each of `tensors`. Those of running values are zeros."""
    return [allocate(tensor, tensor.shape) for tensor in call.tensors]


def check(call: Call) -> None:
    like, tensors, flags, counts, eps = call
    if not len(flags) == len(counts) == len(eps) or min(counts, default=0) < 1:
        raise ValueError(f"counts is {counts}; expected a positive one for each of flags and eps")
    expected = sum(n * _tensors_of_a_layer(each) for each, n in zip(flags, counts, strict=True))
    if len(tensors) != expected:
        raise ValueError(f"tensors has {len(tensors)} items; expected {expected}")
    for stack_flags, members in zip(flags, stacks_of(call, tensors), strict=True):
        for member in members:
            _check_member(like, member, members[0].weight.shape, stack_flags)


def _check_member(like: Tensor, member: Member, shape: Sequence[int], flags: int) -> None:
    weight, bias, scale, shift = member
    check_floats(like=like, weight=weight, bias=bias, scale=scale, shift=shift)
    check_shape("weight", weight, shape or ("outputs",))
    check_not_empty("weight", weight)
    check_shape("bias", bias, shape[:1])
    if flags & (NORMED | RUNNING):
        check_shape("weight", weight, ("outputs",) if flags & RUNNING else ("outputs", "inputs"))
    check_shape("scale", scale, shape[-1:])
    check_shape("shift", shift, shape[-1:])
    if (flags & CENTRED and not flags & NORMED) or (flags & RUNNING and not flags & BIASED):
        raise ValueError(
            f"flags has {flags}; expected NORMED with CENTRED, and BIASED with RUNNING"
        )


def check_backward(call: BackwardCall) -> None:
    forward = Call(*call[:5])
    check(forward)
    for grad, like in zip(call.grad_layers, outputs(forward, new_meta), strict=True):
        check_floats(like=call.like, grad_layers=grad)
        check_shape("one of grad_layers", grad, like.shape)
