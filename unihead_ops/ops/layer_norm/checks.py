"""Argument checks of the residual sum and its norm."""

from torch import Tensor

from unihead_ops.ops._checks import check_floats, check_not_empty, check_same_type, check_shape


def check_layer_norm(
    input: Tensor, branch: Tensor | None, eps: float, centre: float, with_total: bool
) -> None:
    check_floats(input=input, branch=branch)
    check_same_type(input=input, branch=branch)
    check_shape("input", input, ("rows", "channels"))
    check_not_empty("input", input, from_axis=1)
    check_shape("branch", branch, input.shape)
