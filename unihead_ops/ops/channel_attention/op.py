"""The public functions, and the operator that carries them out."""

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.tensors import autocast
from unihead_ops.ops.channel_attention.call import BackwardCall, Call, check, outputs
from unihead_ops.ops.channel_attention.reference import on_levels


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
    tokens = (
        q.shape[1] if isinstance(q, Tensor) and q.ndim > 1 else 0
    )  # The check refuses the rest.
    return channel_attention_levels(q, k, v, temperature, [1, tokens], normalize=normalize)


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
    call = Call(autocast(q), autocast(k), autocast(v), temperature, sizes, bool(normalize))
    return OPERATOR(call)[0]


def _example(draw: Draw) -> Call:
    q, k, v = (draw.tokens(2, draw.channels // 2) for _ in range(3))
    return Call(q, k, v, draw.shared(8 + draw.normal(2)), draw.sizes, True)


def _matmul_flops(call: Call | BackwardCall) -> int:
    return 2 * call.v.numel() * call.v.shape[3]


def _backward_flops(call: BackwardCall) -> int:
    q, k, v, temperature = call.needs
    return _matmul_flops(call) * ((q or k or temperature) + q + k + v)


OPERATOR = Operator(
    name="channel_attention",
    package=__package__,
    arguments=Call,
    results=("out", "statistics"),
    check=check,
    outputs=outputs,
    reference=on_levels,
    examples=[_example],
    flops=lambda call: 2 * _matmul_flops(call),
    implementations=[Kernels("cpu"), Kernels("triton")],
    is_empty=lambda call: call.v.numel() == 0,
    backward=Backward(
        arguments=BackwardCall, gradients=("q", "k", "v", "temperature"), flops=_backward_flops
    ),
)
