"""A linear layer. Only float32 on a CPU needs an operator of ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.autograd import Formula
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.tensors import cast
from unihead_ops.ops.tower.linear.call import BackwardCall, Call, check, outputs


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, computed in the type of `input`."""
    weight, bias = cast(weight, input.dtype), cast(bias, input.dtype)
    if not (input.is_cpu and input.dtype == torch.float32 and OPERATOR.fuses(input)):
        return F.linear(input, weight, bias)
    return OPERATOR(Call(input.flatten(0, -2), weight, bias)).unflatten(0, input.shape[:-1])


def _example(draw: Draw) -> Call:
    width = draw.channels
    return Call(draw.rows(width), draw.weight(width, width, inputs=width), draw.weight(width))


def _gradients(needs: Any, grad_output: Tensor, **saved: Any) -> dict[str, Tensor]:
    gradients = OPERATOR.flagged_gradients(needs, grad_output=grad_output, **saved)
    if needs.bias:
        gradients["bias"] = grad_output.sum(0)
    return gradients


def _flops(call: Call | BackwardCall) -> int:
    return 2 * call.input.shape[0] * call.weight.numel()


OPERATOR: Operator = Operator(
    name="linear",
    package=__package__,
    arguments=Call,
    check=check,
    outputs=outputs,
    reference=lambda call: F.linear(*call),
    examples=[_example],
    flops=_flops,
    implementations=[Kernels("cpu")],
    backward=Backward(
        arguments=BackwardCall,
        gradients=("input", "weight"),
        flops=lambda call: _flops(call) * sum(call.needs),
    ),
    formula=Formula(BackwardCall._fields, _gradients),
)
