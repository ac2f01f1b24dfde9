"""Argument checks of the feed-forward block."""

from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_not_empty,
    check_same_type,
    check_shape,
)


def check_feed_forward(
    input: Tensor,
    branch: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    eps: float,
    keep: bool,
) -> None:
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
