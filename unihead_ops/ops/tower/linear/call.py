"""The arguments of the linear layer, their checks, and the output's shape."""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import check_floats, check_given, check_same_type, check_shape
from unihead_ops._core.passes import Allocate


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None


class BackwardCall(NamedTuple):
    grad_output: Tensor
    input: Tensor
    weight: Tensor
    needs: list[bool]


def outputs(call: Call, allocate: Allocate) -> Tensor:
    return allocate(call.input, (call.input.shape[0], call.weight.shape[0]))


def check(call: Call) -> None:
    input, weight, bias = call
    check_given(weight=weight)
    check_floats(input=input, weight=weight, bias=bias)
    check_same_type(input=input, weight=weight, bias=bias)
    check_shape("weight", weight, ("out features", "in features"))
    check_shape("input", input, ("rows", weight.shape[1]))
    check_shape("bias", bias, weight.shape[:1])
