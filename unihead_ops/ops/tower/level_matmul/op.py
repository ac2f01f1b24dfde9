"""The functions, and two operators, each of which gives the other's gradient."""

from typing import Any

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.autograd import Formula
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Operator
from unihead_ops._core.tensors import cast, wide_type
from unihead_ops.ops.tower.level_matmul import reference
from unihead_ops.ops.tower.level_matmul.call import (
    LinearCall,
    OuterCall,
    check_linear,
    check_outer,
    linear_outputs,
    outer_outputs,
)


def level_gram(tokens: Tensor, sizes: list[int]) -> Tensor:
    """`Σ x xᵀ` over each image's level of `(B, S, C)` tokens: `(B, levels, C, C)`, in float32."""
    return OUTER(OuterCall(tokens, None, sizes))


def level_linear(tokens: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    """Each of `(B, S, K)` tokens times its own of `(B, levels, M, K)` float32 matrices."""
    return LINEAR(LinearCall(tokens, cast(matrices, wide_type(tokens)), sizes))


def _linear_example(draw: Draw) -> LinearCall:
    width = 2 * draw.channels
    matrices = draw.normal(draw.batch, len(draw.sizes) // 2, width, width) * width**-0.5
    return LinearCall(draw.tokens(width), draw.batched(matrices), draw.sizes)


def _outer_flops(call: OuterCall) -> int:
    return 2 * call.left.numel() * (call.left if call.right is None else call.right).shape[2]


def _outer_gradients(
    needs: Any, grad_output: Tensor, left: Tensor, right: Tensor | None, sizes: list[int]
) -> dict[str, Tensor]:
    if right is None:
        return {"left": LINEAR.run_again(LinearCall(left, grad_output + grad_output.mT, sizes))}
    return {
        "left": LINEAR.run_again(LinearCall(right, grad_output, sizes)),
        "right": LINEAR.run_again(LinearCall(left, grad_output.mT, sizes)),
    }


def _linear_gradients(
    needs: Any, grad_output: Tensor, input: Tensor, matrices: Tensor, sizes: list[int]
) -> dict[str, Tensor]:
    gradients = {}
    if needs.input:
        gradients["input"] = LINEAR.run_again(LinearCall(grad_output, matrices.mT, sizes))
    if needs.matrices:
        gradients["matrices"] = OUTER.run_again(OuterCall(grad_output, input, sizes))
    return gradients


OUTER: Operator = Operator(
    name="level_outer",
    package=__package__,
    arguments=OuterCall,
    check=check_outer,
    outputs=outer_outputs,
    reference=reference.level_outer,
    examples=[lambda draw: OuterCall(draw.tokens(2 * draw.channels), None, draw.sizes)],
    flops=_outer_flops,
    implementations=[Kernels("cpu", forward="outer"), Kernels("triton", forward="outer")],
    formula=Formula(OuterCall._fields, _outer_gradients),
)

LINEAR: Operator = Operator(
    name="level_linear",
    package=__package__,
    arguments=LinearCall,
    check=check_linear,
    outputs=linear_outputs,
    reference=reference.level_linear,
    examples=[_linear_example],
    flops=lambda call: 2 * call.input.numel() * call.matrices.shape[2],
    implementations=[Kernels("cpu", forward="linear"), Kernels("triton", forward="linear")],
    formula=Formula(LinearCall._fields, _linear_gradients),
)
