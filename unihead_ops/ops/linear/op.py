"""A linear layer. Only float32 on a CPU needs an operator of ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import fake_gradients, refuse_double_backward, spread_gradients
from unihead_ops.ops._tensors import cast
from unihead_ops.ops.linear.checks import check_linear
from unihead_ops.ops.linear.products import outer_products, project


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, computed in the type of `input`."""
    weight, bias = cast(weight, input.dtype), cast(bias, input.dtype)
    if not (input.is_cpu and input.dtype == torch.float32 and runs_fused(input, needs="triton")):
        return F.linear(input, weight, bias)
    return _forward(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


@torch.library.custom_op("unihead_ops::linear", mutates_args=())
def _forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_linear(input, weight, bias)
    return project(input, weight, bias)


@torch.library.custom_op("unihead_ops::linear_backward", mutates_args=())
def _backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, needs: list[bool]
) -> list[Tensor]:
    grad_input = project(grad_output, weight.T) if needs[0] else None
    grad_weight = outer_products(grad_output, input) if needs[1] else None
    return [gradient for gradient in (grad_input, grad_weight) if gradient is not None]


@_forward.register_fake
def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_linear(input, weight, bias)
    return input.new_empty(input.shape[0], weight.shape[0])


@_backward.register_fake
def _fake_backward(grad: Any, input: Tensor, weight: Tensor, needs: list[bool]) -> list[Tensor]:
    return fake_gradients((input, weight), needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *needs, needs_bias = ctx.needs_input_grad
    gradients = _backward(grad_output, *ctx.saved_tensors, needs) if any(needs) else []
    return *spread_gradients(gradients, needs), grad_output.sum(0) if needs_bias else None


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.linear)
def _forward_flops(input: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * input[0] * weight[0] * weight[1]


@register_flop_formula(torch.ops.unihead_ops.linear_backward)
def _backward_flops(grad: Any, input: Any, weight: Any, needs: list[bool], **_: Any) -> int:
    return _forward_flops(input, weight) * sum(needs)
