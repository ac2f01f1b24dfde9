"""The public functions, and the operator that carries them out."""

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.examples import Draw
from unihead_ops._core.levels import level_shapes
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.signatures import remembered
from unihead_ops._core.tensors import autocast
from unihead_ops.ops.dual_axial_attention.call import BackwardCall, Call, check, check_maps, outputs
from unihead_ops.ops.dual_axial_attention.reference import CAB_TAPS, on_levels

MAX_GPU_HEAD_SIZE = 128  # One warp holds a head's tiles.

_check_maps = remembered(check_maps)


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
    _check_maps(q, k, v, cab_weight, cab_bias, scale, stripe)
    sizes = list(q.shape[1:3])
    q, k, v = q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)
    out = OPERATOR(Call(q, k, v, cab_weight, cab_bias, sizes, scale, stripe))[0]
    return out.unflatten(1, sizes)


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
    return OPERATOR(Call(autocast(qkv), None, None, cab_weight, cab_bias, sizes, scale, stripe))[0]


def _example(draw: Draw) -> Call:
    half = draw.channels // 2
    cab = draw.shared(draw.normal(2, half, 3, 3) / 3), draw.shared(draw.normal(2, half))
    return Call(draw.tokens(5, half // 16, 16), None, None, *cab, draw.sizes, None, 1)


def _step_flops(call: Call | BackwardCall) -> tuple[int, int]:
    """Those of one dot product between every pair of tokens in a group, and those of the CAB."""
    (batch, tokens, _, heads, head_size), stripe = call.q.shape, call.stripe
    pairs = sum(
        (lines // stripe * stripe**2 + (lines % stripe) ** 2) * line_length**2
        for shape in level_shapes(call.sizes)
        for lines, line_length in (shape, shape[::-1])
    )
    taps = 0 if call.cab_weight is None else 2 * CAB_TAPS * tokens
    return 2 * batch * heads * head_size * pairs, 2 * batch * heads * head_size * taps


def _flops(call: Call) -> int:
    scores, cab = _step_flops(call)
    return 2 * scores + cab


def _backward_flops(call: BackwardCall) -> int:
    """What the reference would count. Recomputing the scores is left out."""
    q, k, v = [call.needs[0]] * 3 if call.k is None else call.needs[:3]
    scores, cab = _step_flops(call)
    return scores * ((q or k) + q + k + v) + cab * (v + call.needs[3])


def _gpu_limit(call: Call) -> str | None:
    if (head_size := call.q.shape[-1]) <= MAX_GPU_HEAD_SIZE:
        return None
    return f"the head size is {head_size}, and the GPU kernels take at most {MAX_GPU_HEAD_SIZE}"


OPERATOR = Operator(
    name="dual_axial_attention",
    package=__package__,
    arguments=Call,
    results=("out", "logsumexp"),
    check=check,
    outputs=outputs,
    reference=on_levels,
    examples=[_example],
    flops=_flops,
    implementations=[Kernels("cpu"), Kernels("triton", limit=_gpu_limit)],
    is_empty=lambda call: call.q.numel() == 0,
    backward=Backward(
        arguments=BackwardCall,
        gradients=("q", "k", "v", "cab_weight", "cab_bias"),
        flops=_backward_flops,
    ),
)
