"""The tower's large matrix multiplications, between rows of tokens and small matrices.

They go to PyTorch's libraries, except in float32 on x86. There `torch.mm` is MKL's, which on AMD
processors has half the speed of our own kernel.
"""

import torch
from torch import Tensor

from unihead_ops._backends import backend_for
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.tensors import dense, dense_rows, wide_type

CHUNK_ROWS = 1024
_OWN_KERNEL_FROM_ROWS = 48  # Fewer would not repay packing the matrix.


def row_chunks(rows: Tensor) -> list[slice]:
    """At least one run of `rows`. What is computed from a run stays in the cache."""
    return [slice(first, first + CHUNK_ROWS) for first in range(0, len(rows) or 1, CHUNK_ROWS)]


def project(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`rows @ weight.T + bias`, for `(N, K)` rows and an `(M, K)` weight."""
    if out is None:
        out = new_buffer(rows, (len(rows), len(weight)))
    if suits_own_kernel(rows, weight):
        rows, bias = dense_rows(rows, rows.dtype), dense(bias, rows.dtype)
        backend_for(rows).launch("linear_project", rows=rows, weight=weight, bias=bias, output=out)
        return out
    if bias is None:
        return torch.mm(rows, weight.T, out=out)
    return torch.addmm(bias, rows, weight.T, out=out)


def add_outer_products(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left.T @ right`. Pass None for the first chunk, and the result for the next."""
    product = outer_products(left, right)
    return product if total is None else total.to(wide_type(total)).add_(product)


def outer_products(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`left.T @ right`, which takes less work if they are one tensor."""
    if out is None:
        out = left.new_empty(left.shape[1], right.shape[1])
    if not suits_own_kernel(left, right):
        return torch.mm(left.T, right, out=out)
    other = None if right is left else dense_rows(right, left.dtype)
    left = dense_rows(left, left.dtype)
    backend_for(left).launch("linear_outer", left=left, right=other, total=out)
    return out


def suits_own_kernel(rows: Tensor, other: Tensor) -> bool:
    return (
        rows.dtype == other.dtype == torch.float32
        and len(rows) >= _OWN_KERNEL_FROM_ROWS
        and min(rows.numel(), other.numel()) > 0
        and backend_for(rows).name in ("avx512", "avx2")
    )
