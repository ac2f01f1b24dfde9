"""Argument checks of channel attention."""

from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_level_count,
    check_same_type,
    check_shape,
    check_tokens,
)


def check_arguments(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> None:
    check_given(q=q, k=k, v=v, temperature=temperature)
    check_floats(q=q, k=k, v=v, temperature=temperature)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", "tokens", "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, q.shape)
    check_shape("temperature", temperature, q.shape[2:3])


def check_channel_attention(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, sizes: list[int], normalize: bool
) -> None:
    check_arguments(q, k, v, temperature)
    check_tokens("q", q, sizes, "heads", "head size")
    check_level_count(len(sizes) // 2)
