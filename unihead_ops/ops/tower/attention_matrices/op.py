"""The function, and the operator that carries it out. On a CPU, the reference is quick enough."""

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops.ops.tower.attention_matrices import reference
from unihead_ops.ops.tower.attention_matrices.call import BackwardCall, Call, Kept, check, outputs
from unihead_ops.ops.tower.fold_layers.call import CENTRE


def attention_matrices(
    gram: Tensor,
    queries: Tensor,
    key_values: Tensor,
    temperature: Tensor,
    project: Tensor,
    bias: Tensor,
    *,
    normalize: bool,
) -> Tensor:
    """The `(B, levels, 2C, 2C)` matrices that give both blocks' attention branches.

    `gram`, of that shape too, is of both streams' tokens, normalised around `CENTRE`. The weights
    have their norms folded in, and call.py gives their layouts.
    """
    call = Call(gram.flatten(0, 1), queries, key_values, temperature, project, bias, normalize)
    return OPERATOR(call)[0].view_as(gram)


def _example(draw: Draw) -> Call:
    width = draw.channels
    tokens = (
        8 * draw.normal(draw.batch * len(draw.sizes) // 2, 32, 2 * width)
    ).round() / 8 + CENTRE

    def weights(count: int) -> Tensor:
        return draw.shared(draw.normal(count, width, width) * width**-0.5)

    temperature, bias = draw.shared(4 + draw.normal(2, 2)), draw.shared(draw.normal(2, width))
    gram = draw.batched(tokens.mT @ tokens)
    return Call(gram, weights(2), weights(4), temperature, weights(2), bias, True)


def _flops(call: Call | BackwardCall) -> int:
    channels, heads = call.bias.shape[1], call.temperature.shape[1]
    return (
        2
        * call.gram.shape[0]
        * channels**2
        * (6 * channels + 2 * channels * call.normalize + 4 * channels // heads)
    )


OPERATOR = Operator(
    name="attention_matrices",
    package=__package__,
    arguments=Call,
    results=("matrices", *Kept._fields),
    check=check,
    outputs=outputs,
    reference=reference.attention_matrices,
    examples=[_example],
    flops=_flops,
    implementations=[Kernels("triton")],
    is_empty=lambda call: call.gram.shape[0] == 0,
    backward=Backward(
        arguments=BackwardCall, gradients=Call._fields[:6], flops=lambda call: 2 * _flops(call)
    ),
)
