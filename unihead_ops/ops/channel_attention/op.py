"""The public functions, and the custom operators that carry them out."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._attention import launch_code, register_backward
from unihead_ops.ops._autograd import fake_gradients, finish_gradients
from unihead_ops.ops._checks import check_tokens
from unihead_ops.ops._levels import MAX_LEVELS
from unihead_ops.ops._tensors import autocast, cast, dense_rows, wide_type
from unihead_ops.ops.channel_attention import reference
from unihead_ops.ops.channel_attention.checks import check_arguments, check_channel_attention
from unihead_ops.ops.channel_attention.problem import Problem


def channel_attention(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, *, normalize: bool = True
) -> Tensor:
    """Attention between channels. For each image and head,

        A[i, j]   = softmax over j of (temperature · Σₙ q[n, i] · k[n, j])
        out[n, i] = Σⱼ A[i, j] · v[n, j]

    Sums over the tokens run in float32 or wider, so float16 does not overflow in them.

    Args:
        q: Queries, `(B, N, heads, D)`.
        k: Keys, of the same shape.
        v: Values, of the same shape.
        temperature: `(heads,)`.
        normalize: Whether to first divide each channel of `q` and `k` by its L2 norm over the
            tokens, or by 1e-12 if that is larger.

    Returns:
        `(B, N, heads, D)`.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_arguments(q, k, v, temperature)
    if not runs_fused(q, needs="triton"):
        return reference.channel_attention(q, k, v, temperature, normalize=normalize)
    return _forward(q, k, v, temperature, [1, q.shape[1]], normalize)[0]


def channel_attention_levels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    temperature: Tensor,
    sizes: list[int],
    *,
    normalize: bool = True,
) -> Tensor:
    """`channel_attention` on each level of a pyramid's tokens, `(B, S, heads, D)`."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_arguments(q, k, v, temperature)
    check_tokens("q", q, sizes, "heads", "head size")
    if not runs_fused(q, needs="triton") or len(sizes) > 2 * MAX_LEVELS:
        return reference.channel_attention_levels(q, k, v, temperature, sizes, normalize=normalize)
    return _forward(q, k, v, temperature, sizes, normalize)[0]


def _convert(problem: Problem, dtype: torch.dtype) -> Problem:
    q, k, v = (dense_rows(features, dtype) for features in problem[:3])
    temperature = dense_rows(problem.temperature, wide_type(q))
    return Problem(q, k, v, temperature, problem.sizes, problem.normalize)


def _new_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    check_channel_attention(*problem)
    v = problem.v
    return v.new_empty(v.shape), v.new_empty(problem.statistics_shape, dtype=wide_type(v))


@torch.library.custom_op("unihead_ops::channel_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, sizes: list[int], normalize: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the statistics that the backward pass needs."""
    problem = Problem(q, k, v, temperature, sizes, normalize)
    check_channel_attention(*problem)
    if v.numel() == 0:
        out, statistics = _new_outputs(*problem)
        return out, statistics.zero_()
    backend, device, dtype = launch_code("channel_attention", v)
    out, statistics = device.forward(backend, _convert(problem, dtype))
    return cast(out, v.dtype), statistics


@torch.library.custom_op("unihead_ops::channel_attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor,
    statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    temperature: Tensor,
    sizes: list[int],
    normalize: bool,
    needs: list[bool],
) -> list[Tensor]:
    inputs = q, k, v, temperature
    if grad_out.numel() == 0:
        return [gradient.zero_() for gradient in fake_gradients(inputs, needs)]
    backend, device, dtype = launch_code("channel_attention", v)
    problem = _convert(Problem(*inputs, sizes, normalize), dtype)
    gradients = device.backward(
        backend, problem, statistics.contiguous(), dense_rows(grad_out, dtype), needs
    )
    return finish_gradients(gradients, inputs)


_forward.register_fake(_new_outputs)
register_backward(_forward, _backward, tensors=4)


def _product_flops(v: torch.Size) -> int:
    return 2 * v[0] * v[1] * v[2] * v[3] ** 2


@register_flop_formula(torch.ops.unihead_ops.channel_attention)
def _forward_flops(q: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * _product_flops(q)


@register_flop_formula(torch.ops.unihead_ops.channel_attention_backward)
def _backward_flops(grad_out: torch.Size, *arguments: Any, **_: Any) -> int:
    needs_q, needs_k, needs_v, needs_temperature = arguments[-1]
    needs_weights = needs_q or needs_k or needs_temperature
    return _product_flops(grad_out) * (needs_weights + needs_q + needs_k + needs_v)
