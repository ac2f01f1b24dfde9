"""The arguments of channel attention, their checks, and the results' shapes."""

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
from unihead_ops._core.tensors import dense_rows, wide_type


class Call(NamedTuple):
    q: Tensor  # (B, S, heads, D), as are k and v.
    k: Tensor
    v: Tensor
    temperature: Tensor  # (heads,)
    sizes: list[int]
    normalize: bool


class BackwardCall(NamedTuple):
    grad_out: Tensor
    statistics: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    temperature: Tensor
    sizes: list[int]
    normalize: bool
    needs: list[bool]


def outputs(call: Call, allocate: Allocate) -> tuple[Tensor, Tensor]:
    """The result, and the statistics from which the backward pass restores the attention."""
    v = call.v
    return allocate(v, v.shape), allocate(v, statistics_shape(call), wide_type(v))


def matrices_shape(call: Call) -> tuple[int, ...]:
    """That of one D×D matrix for each image, level and head."""
    batch, _, heads, size = call.v.shape
    return batch, len(call.sizes) // 2, heads, size, size


def statistics_shape(call: Call) -> tuple[int, ...]:
    """That of qᵀk, and below it, when normalising, a row each of q's and k's squared norms."""
    *matrices, rows, columns = matrices_shape(call)
    return *matrices, rows + 2 * call.normalize, columns


def for_kernels(call: Call | BackwardCall, dtype: torch.dtype) -> Call:
    """The forward arguments, with features of `dtype`, and each last dimension contiguous."""
    q, k, v = dense_rows(call.q, dtype), dense_rows(call.k, dtype), dense_rows(call.v, dtype)
    return Call(q, k, v, dense_rows(call.temperature, wide_type(q)), call.sizes, call.normalize)


def check(call: Call) -> None:
    q, k, v, temperature, sizes, _ = call
    check_given(q=q, k=k, v=v, temperature=temperature)
    check_floats(q=q, k=k, v=v, temperature=temperature)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", "tokens", "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, q.shape)
    check_shape("temperature", temperature, q.shape[2:3])
    check_tokens("q", q, sizes, "heads", "head size")
