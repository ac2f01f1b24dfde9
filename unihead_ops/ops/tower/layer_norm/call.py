"""The arguments of the residual sum and its norm, their checks, and the results' shapes."""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import check_floats, check_not_empty, check_same_type, check_shape
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import wide_type


class Call(NamedTuple):
    input: Tensor  # (rows, channels)
    branch: Tensor | None
    eps: float
    centre: float
    with_total: bool


class BackwardCall(NamedTuple):
    grad_total: Tensor | None
    grad_normal: Tensor
    normal: Tensor
    inverse_deviation: Tensor
    centre: float


def outputs(call: Call, allocate: Allocate) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, which is empty unless `with_total`, its norm, and each row's inverse deviation."""
    input = call.input
    total = allocate(input, input.shape if call.with_total else (0,))
    return total, allocate(input, input.shape), allocate(input, input.shape[:1], wide_type(input))


def backward_outputs(call: BackwardCall, allocate: Allocate) -> Tensor:
    return allocate(call.normal, call.normal.shape)


def check(call: Call) -> None:
    _check_rows(input=call.input, branch=call.branch)


def check_backward(call: BackwardCall) -> None:
    _check_rows(normal=call.normal, grad_normal=call.grad_normal, grad_total=call.grad_total)
    check_floats(normal=call.normal, inverse_deviation=call.inverse_deviation)
    check_shape("inverse_deviation", call.inverse_deviation, call.normal.shape[:1])


def _check_rows(**tensors: Tensor | None) -> None:
    check_floats(**tensors)
    check_same_type(**tensors)
    (leader, first), *others = tensors.items()
    assert first is not None
    check_shape(leader, first, ("rows", "channels"))
    check_not_empty(leader, first, from_axis=1)
    for name, tensor in others:
        check_shape(name, tensor, first.shape)
