"""What the CPU's and Triton's launch code share: the tensors as the kernels take them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unihead_ops._backends.memory import new_buffer, new_result
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import dense, dense_rows
from unihead_ops.ops.dual_axial_attention.call import BackwardCall, Call
from unihead_ops.ops.dual_axial_attention.reference import CAB_TAPS, split_projection


class Problem(NamedTuple):
    """The inputs of both passes. The last dimension of each tensor is contiguous."""

    q: Tensor  # (B, S, 2, heads, D)
    k: Tensor  # (B, S, 2, heads, D)
    v: Tensor  # (B, S, heads, D)
    cab_taps: Tensor | None  # (2, 9, heads·D), contiguous
    sizes: list[int]
    scale: float
    stripe: int

    @classmethod
    def of(cls, call: Call | BackwardCall, dtype: torch.dtype) -> "Problem":
        q, k, v = dense_rows(call.q, dtype), dense_rows(call.k, dtype), dense_rows(call.v, dtype)
        if k is None or v is None:
            q, k, v = split_projection(q)
        taps = None if call.cab_weight is None else dense(call.cab_weight.flatten(2).mT, dtype)
        scale = q.shape[-1] ** -0.5 if call.scale is None else float(call.scale)
        return cls(q, k, v, taps, call.sizes, scale, min(call.stripe, 2**30))


class Gradients(NamedTuple):
    """Where the backward pass writes. One that is not wanted is None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


# Takes the problem, the log-sum-exp, the result's gradient, the gradients to fill, and whether the
# CAB's are needed. Returns the shares, `(n, 2, 10, heads·D)`, that sum to those.
Differentiate = Callable[[Problem, Tensor, Tensor, Gradients, bool], Tensor | None]


def allocator(call: Call | BackwardCall) -> Allocate:
    """Only the modules pass a whole projection."""
    return new_buffer if call.k is None else new_result


def run_backward(call: BackwardCall, dtype: torch.dtype, kernels: Differentiate) -> list[Tensor]:
    inputs, needs = (call.q, call.k, call.v, call.cab_weight, call.cab_bias), call.needs
    gradients = [
        allocator(call)(x, x.shape, dtype) if need and x is not None else None
        for x, need in zip(inputs[:3], needs, strict=False)
    ]
    packed = gradients[0] if call.k is None else None
    cab_shares = kernels(
        Problem.of(call, dtype),
        call.logsumexp.contiguous(),
        dense_rows(call.grad_out, dtype),
        Gradients(*(gradients if packed is None else split_projection(packed))),
        any(needs[3:]),
    )
    grad_weight = grad_bias = None
    if cab_shares is not None:
        sums = cab_shares.sum(0)
        grad_weight = sums[:, :CAB_TAPS].mT.unflatten(2, (3, 3)) if needs[3] else None
        grad_bias = sums[:, CAB_TAPS].clone() if needs[4] else None
    return finish_gradients([*gradients, grad_weight, grad_bias], inputs)
