"""Argument checks of channel attention."""

from torch import Tensor

from unihead_ops.ops._checks import check_floats, check_given, check_same_type, check_shape


def check_arguments(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> None:
    check_given(q=q, k=k, v=v, temperature=temperature)
    check_floats(q=q, k=k, v=v, temperature=temperature)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", "tokens", "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, q.shape)
    check_shape("temperature", temperature, q.shape[2:3])
