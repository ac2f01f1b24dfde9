"""Argument checks of the linear layer."""

from torch import Tensor

from unihead_ops.ops._checks import check_floats, check_given, check_same_type, check_shape


def check_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_given(weight=weight)
    check_floats(input=input, weight=weight, bias=bias)
    check_same_type(input=input, weight=weight, bias=bias)
    check_shape("weight", weight, ("out features", "in features"))
    check_shape("input", input, ("rows", weight.shape[1]))
    check_shape("bias", bias, weight.shape[:1])
