"""The arguments of dual-axial attention, their checks, and the results' shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_same_type,
    check_shape,
    check_tokens,
)
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import wide_type


class Call(NamedTuple):
    """Maps are tokens. Without `k` and `v`, `q` is the whole projection, `(B, S, 5, heads, D)`."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cab_weight: Tensor | None
    cab_bias: Tensor | None
    sizes: list[int]
    scale: float | None
    stripe: int


class BackwardCall(NamedTuple):
    grad_out: Tensor
    logsumexp: Tensor
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cab_weight: Tensor | None
    cab_bias: Tensor | None
    sizes: list[int]
    scale: float | None
    stripe: int
    needs: list[bool]


def outputs(call: Call, allocate: Allocate) -> tuple[Tensor, Tensor]:
    """The result, and its scores' log-sum-exp."""
    batch, tokens, _, heads, head_size = call.q.shape
    queries = batch, tokens, 2, heads
    return allocate(call.q, (*queries, head_size)), allocate(call.q, queries, wide_type(call.q))


def check(call: Call) -> None:
    q, k, v, cab_weight, cab_bias, sizes, scale, stripe = call
    if k is None and v is None:
        check_floats(qkv=q)
        check_tokens("qkv", q, sizes, 5, "heads", "head size")
    else:
        _check_features(q, k, v, ("tokens",))
        check_tokens("q", q, sizes, 2, "heads", "head size")
    _check_options(q, scale, stripe, cab_weight, cab_bias)


def check_maps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cab_weight: Tensor | None,
    cab_bias: Tensor | None,
    scale: float | None,
    stripe: int,
) -> None:
    """Checks the arguments of `dual_axial_attention`, whose maps have a height and a width."""
    _check_features(q, k, v, ("height", "width"))
    _check_options(q, scale, stripe, cab_weight, cab_bias)


def _check_features(q: Tensor, k: Tensor | None, v: Tensor | None, map_axes: Sequence[str]) -> None:
    check_given(q=q, k=k, v=v)
    check_floats(q=q, k=k, v=v)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", *map_axes, 2, "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, (*q.shape[:-3], *q.shape[-2:]))


def _check_options(
    q: Tensor, scale: float | None, stripe: int, cab_weight: Tensor | None, cab_bias: Tensor | None
) -> None:
    """`q` is any tensor of the features' device that ends in `(heads, D)`."""
    if scale is not None and not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"scale is a {type(scale).__name__}; expected a number or None")
    if not isinstance(stripe, (int, torch.SymInt)):
        raise TypeError(f"stripe is a {type(stripe).__name__}; expected an integer")
    if stripe < 1:
        raise ValueError(f"stripe is {stripe}; expected at least 1")
    if q.shape[-1] == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected a head size of at least 1")
    if cab_weight is None and cab_bias is not None:
        raise ValueError("cab_weight is None; expected a tensor, since cab_bias is given")
    channels = q.shape[-2] * q.shape[-1]
    check_floats(q=q, cab_weight=cab_weight, cab_bias=cab_bias)
    check_shape("cab_weight", cab_weight, (2, channels, 3, 3))
    check_shape("cab_bias", cab_bias, (2, channels))
