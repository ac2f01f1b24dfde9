"""Channel attention on the CPU: a Gram matrix, its softmax, and that applied to the values."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_result
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.levels import level_tokens
from unihead_ops._core.tensors import cast, dense_rows, wide_type
from unihead_ops.ops.channel_attention.call import BackwardCall, Call, for_kernels
from unihead_ops.ops.channel_attention.reference import NORM_FLOOR


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor]:
    q, k, v, temperature, sizes, normalize = for_kernels(call, wide_type(call.v))
    statistics = level_grams(backend, q, k, sizes, squares=normalize)
    out = apply_matrices(backend, v, _weights(backend, temperature, statistics), sizes)
    return cast(out, call.v.dtype), statistics


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    real, inputs = wide_type(call.v), (call.q, call.k, call.v, call.temperature)
    q, k, v, temperature, sizes, normalize = for_kernels(call, real)
    grad_out, statistics = dense_rows(call.grad_out, real), call.statistics.contiguous()
    needs_q, needs_k, needs_v, needs_temperature = call.needs
    weights = _weights(backend, temperature, statistics)
    grad_v = apply_matrices(backend, grad_out, weights.mT, sizes) if needs_v else None
    if not (needs_q or needs_k or needs_temperature):
        return finish_gradients([None, None, grad_v, None], inputs)

    grads = level_grams(backend, grad_out, v, sizes)
    pulls = v.new_empty(*grads.shape[:3], 2, v.shape[3])
    temperature_shares = v.new_empty(grads.shape[:3])
    backend.launch(
        "channel_softmax_backward",
        statistics=statistics,
        weights=weights,
        temperature=temperature,
        norm_floor=NORM_FLOOR,
        grads=grads,
        pulls=pulls,
        grad_temperature=temperature_shares,
    )
    q_pull, k_pull = pulls.unbind(3) if normalize else (None, None)
    gradients = [
        _token_gradient(backend, q, q_pull, k, grads, sizes) if needs_q else None,
        _token_gradient(backend, k, k_pull, q, grads.mT, sizes) if needs_k else None,
        grad_v,
        temperature_shares.sum((0, 1)) if needs_temperature else None,
    ]
    return finish_gradients(gradients, inputs)


def _weights(backend: Backend, temperature: Tensor, statistics: Tensor) -> Tensor:
    head_size = statistics.shape[4]
    weights = statistics.new_empty(*statistics.shape[:3], head_size, head_size)
    backend.launch(
        "channel_softmax",
        statistics=statistics,
        weights=weights,
        temperature=temperature,
        norm_floor=NORM_FLOOR,
    )
    return weights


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
    out = new_result(x, (*x.shape[:3], matrices.shape[3]))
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
