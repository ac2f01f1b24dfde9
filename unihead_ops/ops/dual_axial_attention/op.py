"""The public functions, and the custom operators that carry them out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._attention import launch_code, register_backward
from unihead_ops.ops._autograd import fake_gradients, finish_gradients
from unihead_ops.ops._buffers import new_buffer, new_result
from unihead_ops.ops._checks import check_floats, check_tokens
from unihead_ops.ops._levels import MAX_LEVELS, level_shapes
from unihead_ops.ops._tensors import autocast, cast, dense, dense_rows, wide_type
from unihead_ops.ops.dual_axial_attention import reference
from unihead_ops.ops.dual_axial_attention.checks import (
    MAX_GPU_HEAD_SIZE,
    check_dual_axial_attention,
    check_features,
    check_options,
)
from unihead_ops.ops.dual_axial_attention.problem import CAB_TAPS, Gradients, Problem
from unihead_ops.ops.dual_axial_attention.reference import split_projection


def dual_axial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    stripe: int = 1,
    cab_weight: Tensor | None = None,
    cab_bias: Tensor | None = None,
) -> Tensor:
    """Softmax attention within each column (axis 0) and each row (axis 1), with shared values.

    The inputs may be strided views of one projection, and are read in place.

    Args:
        q: Queries, `(B, H, W, 2, heads, D)`.
        k: Keys, of the same shape.
        v: Values, `(B, H, W, heads, D)`.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        stripe: A token attends to its whole group of this many columns, or rows. The last group
            may be narrower.
        cab_weight: `(2, heads·D, 3, 3)`. Adds to each axis's result that axis's zero-padded
            depthwise convolution of `v`: the cross-axis aggregation block.
        cab_bias: `(2, heads·D)`, that convolution's bias.

    Returns:
        `(B, H, W, 2, heads, D)`.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_features(q, k, v, ("height", "width"))
    check_options(q, scale, stripe, cab_weight, cab_bias)
    if not _has_kernels(q):
        return reference.dual_axial_attention(
            q, k, v, scale=scale, stripe=stripe, cab_weight=cab_weight, cab_bias=cab_bias
        )
    sizes = list(q.shape[1:3])
    q, k, v = q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)
    return _forward(q, k, v, cab_weight, cab_bias, sizes, scale, stripe)[0].unflatten(1, sizes)


def dual_axial_attention_levels(
    qkv: Tensor,
    sizes: list[int],
    *,
    scale: float | None = None,
    stripe: int = 1,
    cab_weight: Tensor | None = None,
    cab_bias: Tensor | None = None,
) -> Tensor:
    """`dual_axial_attention` on every level of a pyramid, from one projection.

    `qkv` is `(B, S, 5, heads, D)`: column queries, column keys, row queries, row keys and values.
    The result is `(B, S, 2, heads, D)`. The backward pass fills one tensor of `qkv`'s shape.
    """
    qkv = autocast(qkv)
    check_floats(qkv=qkv)
    check_tokens("qkv", qkv, sizes, 5, "heads", "head size")
    check_options(qkv, scale, stripe, cab_weight, cab_bias)
    if not _has_kernels(qkv) or len(sizes) > 2 * MAX_LEVELS:
        return reference.dual_axial_attention_levels(
            qkv, sizes, scale=scale, stripe=stripe, cab_weight=cab_weight, cab_bias=cab_bias
        )
    return _forward(qkv, None, None, cab_weight, cab_bias, sizes, scale, stripe)[0]


def _has_kernels(q: Tensor) -> bool:
    return runs_fused(q, needs="triton") and not (q.is_cuda and q.shape[-1] > MAX_GPU_HEAD_SIZE)


def _problem(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cab_weight: Tensor | None,
    sizes: list[int],
    scale: float | None,
    stripe: int,
) -> Problem:
    q, k, v = dense_rows(q, dtype), dense_rows(k, dtype), dense_rows(v, dtype)
    if k is None or v is None:
        q, k, v = split_projection(q)
    taps = None if cab_weight is None else dense(cab_weight.flatten(2).mT, dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return Problem(q, k, v, taps, sizes, scale, min(stripe, 2**30))


def _allocator(k: Tensor | None) -> Callable[..., Tensor]:
    """Only the modules pass a whole projection."""
    return new_buffer if k is None else new_result


def _output_shape(q: Tensor) -> tuple[int, ...]:
    return *q.shape[:2], 2, *q.shape[3:]


@torch.library.custom_op("unihead_ops::dual_axial_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cab_weight: Tensor | None,
    cab_bias: Tensor | None,
    sizes: list[int],
    scale: float | None,
    stripe: int,
) -> tuple[Tensor, Tensor]:
    """The result, and its scores' log-sum-exp. Without `k` and `v`, `q` is the whole projection."""
    check_dual_axial_attention(q, k, v, cab_weight, cab_bias, sizes, scale, stripe)
    backend, device, dtype = launch_code("dual_axial_attention", q)
    out = _allocator(k)(q, _output_shape(q), dtype)
    logsumexp = q.new_empty(out.shape[:-1], dtype=wide_type(q))
    if out.numel() > 0:
        problem = _problem(dtype, q, k, v, cab_weight, sizes, scale, stripe)
        bias = cab_bias if backend.is_gpu else cast(cab_bias, dtype)
        device.forward(
            backend, problem, bias if bias is None else bias.contiguous(), out, logsumexp
        )
    return cast(out, q.dtype), logsumexp


@torch.library.custom_op("unihead_ops::dual_axial_attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor,
    logsumexp: Tensor,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cab_weight: Tensor | None,
    cab_bias: Tensor | None,
    sizes: list[int],
    scale: float | None,
    stripe: int,
    needs: list[bool],
) -> list[Tensor]:
    inputs = q, k, v, cab_weight, cab_bias
    if grad_out.numel() == 0:
        return [gradient.zero_() for gradient in fake_gradients(inputs, needs)]
    backend, device, dtype = launch_code("dual_axial_attention", q)
    gradients = [
        _allocator(k)(x, x.shape, dtype) if need and x is not None else None
        for x, need in zip(inputs[:3], needs, strict=False)
    ]
    packed = gradients[0] if k is None else None
    cab_shares = device.backward(
        backend,
        _problem(dtype, q, k, v, cab_weight, sizes, scale, stripe),
        logsumexp.contiguous(),
        dense_rows(grad_out, dtype),
        Gradients(*(gradients if packed is None else split_projection(packed))),
        needs_cab=any(needs[3:]),
    )
    grad_weight = grad_bias = None
    if cab_shares is not None:
        sums = cab_shares.sum(0)
        grad_weight = sums[:, :CAB_TAPS].mT.unflatten(2, (3, 3)) if needs[3] else None
        grad_bias = sums[:, CAB_TAPS].clone() if needs[4] else None
    return finish_gradients([*gradients, grad_weight, grad_bias], inputs)


@_forward.register_fake
def _fake_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    check_dual_axial_attention(q, *rest)
    shape = _output_shape(q)
    return q.new_empty(shape), q.new_empty(shape[:-1], dtype=wide_type(q))


register_backward(_forward, _backward, tensors=5)


def _product_flops(
    q: torch.Size, cab_weight: torch.Size | None, sizes: list[int], stripe: int
) -> tuple[int, int]:
    """The cost of one product between every pair of tokens in a group, and that of the CAB."""
    batch, tokens, _, heads, head_size = q
    pairs = sum(
        (lines // stripe * stripe**2 + (lines % stripe) ** 2) * line_length**2
        for shape in level_shapes(sizes)
        for lines, line_length in (shape, shape[::-1])
    )
    taps = 0 if cab_weight is None else 2 * CAB_TAPS * tokens
    return 2 * batch * heads * head_size * pairs, 2 * batch * heads * head_size * taps


@register_flop_formula(torch.ops.unihead_ops.dual_axial_attention)
def _forward_flops(*arguments: Any, **_: Any) -> int:
    q, _k, _v, cab_weight, _cab_bias, sizes, _scale, stripe = arguments
    product, cab = _product_flops(q, cab_weight, sizes, stripe)
    return 2 * product + cab


@register_flop_formula(torch.ops.unihead_ops.dual_axial_attention_backward)
def _backward_flops(*arguments: Any, **_: Any) -> int:
    """What the eager form would count. Recomputing the scores is left out."""
    q, k, _v, cab_weight, _cab_bias, sizes, _scale, stripe, needs = arguments[2:]
    needs_q, needs_k, needs_v = [needs[0]] * 3 if k is None else needs[:3]
    product, cab = _product_flops(q, cab_weight, sizes, stripe)
    return product * ((needs_q or needs_k) + needs_q + needs_k + needs_v) + cab * (
        needs_v + needs[3]
    )
