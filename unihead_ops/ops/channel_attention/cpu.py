"""Channel attention on the CPU: kernels pass over the tokens, and PyTorch does the D×D steps."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from unihead_ops._runtime import Backend
from unihead_ops.ops._kernels import new_buffer
from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops.channel_attention.problem import Problem
from unihead_ops.ops.channel_attention.reference import NORM_FLOOR


def forward(backend: Backend, problem: Problem) -> tuple[Tensor, Tensor]:
    """The result, and the statistics from which the backward pass restores the attention."""
    q, k, v, temperature, sizes, normalize = problem
    statistics = level_grams(backend, q, k, sizes, squares=normalize)
    cosines = statistics[..., :-2, :] * _inverse_norms(statistics) if normalize else statistics
    weights = (cosines * temperature.view(-1, 1, 1)).softmax(-1)
    return apply_matrices(backend, v, weights, sizes), statistics


def backward(
    backend: Backend, problem: Problem, statistics: Tensor, grad_out: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of q, k, v and the temperature, with None where none is needed."""
    q, k, v, temperature, sizes, normalize = problem
    needs_q, needs_k, needs_v, needs_temperature = needs
    heat = temperature.view(-1, 1, 1)
    inverse_norms = _inverse_norms(statistics) if normalize else 1
    cosines = statistics[..., : v.shape[3], :] * inverse_norms
    weights = (cosines * heat).softmax(-1)
    grad_v = apply_matrices(backend, grad_out, weights.mT, sizes) if needs_v else None
    if not (needs_q or needs_k or needs_temperature):
        return [None, None, grad_v, None]

    logit_grads = level_grams(backend, grad_out, v, sizes)
    logit_grads.sub_((logit_grads * weights).sum(-1, keepdim=True)).mul_(weights)
    heat_grads = logit_grads * cosines
    grad_temperature = None
    if needs_temperature:
        # A row of logit_grads sums to zero but for rounding, which centred cosines do not magnify.
        centred = cosines - (cosines * weights).sum(-1, keepdim=True)
        grad_temperature = centred.mul_(logit_grads).sum((0, 1, 3, 4))
    gram_grads = logit_grads.mul_(heat).mul_(inverse_norms)
    q_pull = k_pull = None
    if normalize:
        # Through its norm, each channel is pulled along itself. The floor has no gradient.
        squares = statistics[..., -2:, :]
        pulls = torch.stack([heat_grads.sum(-1), heat_grads.sum(-2)], dim=-2) * -heat / squares
        q_pull, k_pull = pulls.masked_fill_(squares < NORM_FLOOR**2, 0).unbind(-2)
    return [
        _token_gradient(backend, q, q_pull, k, gram_grads, sizes) if needs_q else None,
        _token_gradient(backend, k, k_pull, q, gram_grads.mT, sizes) if needs_k else None,
        grad_v,
        grad_temperature,
    ]


def level_grams(
    backend: Backend, a: Tensor, b: Tensor, sizes: Sequence[int], squares: bool = False
) -> Tensor:
    """Each level's aᵀb, `(B, levels, heads, I, J)`, from `(B, S, heads, I or J)`.

    With `squares`, two more rows hold each channel's sum of squares: a's, and then b's.
    """
    batch, _, heads, rows = a.shape
    grams = a.new_empty(batch, len(sizes) // 2, heads, rows + 2 * squares, b.shape[3])
    backend.launch("level_grams", a=a, b=b, grams=grams, sizes=sizes)
    return grams


def apply_matrices(
    backend: Backend,
    x: Tensor,
    matrices: Tensor,
    sizes: Sequence[int],
    plus: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Multiplies each token of `(B, S, heads, J)` by its own of `(B, levels, heads, I, J)`.

    `plus` adds other tokens, `(B, S, heads, I)`, times their own of `(B, levels, heads, I)`.
    """
    out = new_buffer(x, (*x.shape[:3], matrices.shape[3]))
    other, factors = plus or (None, None)
    backend.launch(
        "apply_matrices", x=x, matrices=matrices, other=other, factors=factors, out=out, sizes=sizes
    )
    return out


def _token_gradient(
    backend: Backend,
    x: Tensor,
    pull: Tensor | None,
    partner: Tensor,
    gram_grads: Tensor,
    sizes: Sequence[int],
) -> Tensor:
    """The gradient of q, whose partner is k, or the reverse."""
    if pull is None:
        return apply_matrices(backend, partner, gram_grads, sizes)
    grad = apply_matrices(backend, partner, gram_grads, sizes, plus=(x, pull))
    counts = level_tokens(sizes)
    for count, end in zip(counts, accumulate(counts), strict=True):
        if count == 1:  # A lone token normalises to ±1, and then only rounding would be left.
            grad[:, end - 1] *= x[:, end - 1].abs() < NORM_FLOOR
    return grad


def _inverse_norms(statistics: Tensor) -> Tensor:
    """The matrix of 1 / (‖q[:, i]‖ · ‖k[:, j]‖)."""
    inverses = statistics[..., -2:, :].clamp(min=NORM_FLOOR**2).rsqrt_()
    return inverses[..., 0, :, None] * inverses[..., 1, None, :]
