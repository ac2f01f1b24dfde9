"""The function, and the custom operators that carry it out."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import (
    fake_gradients,
    finish_gradients,
    refuse_double_backward,
    spread_gradients,
)
from unihead_ops.ops._checks import check_shape
from unihead_ops.ops._tensors import cast
from unihead_ops.ops.feed_forward import cpu, reference, steps
from unihead_ops.ops.feed_forward.checks import check_feed_forward
from unihead_ops.ops.feed_forward.problem import Kept, Layers, new_kept
from unihead_ops.ops.linear.products import suits_own_kernel


def feed_forward(
    input: Tensor,
    branch: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    *,
    eps: float,
) -> Tensor:
    """`x + reduce(gelu(expand(norm(x))))` for each stream `x` of `input + branch`, in their type.

    Args:
        input, branch: `(…, streams, C)`.
        expand, expand_bias: `(streams, hidden, C)` and `(streams, hidden)`.
        reduce, reduce_bias: `(streams, C, hidden)` and `(streams, C)`.
        eps: of the norm, which has no scale or shift.
    """
    check_shape("branch", branch, input.shape)  # The operator sees only rows.
    expand, reduce, reduce_bias = (cast(x, input.dtype) for x in (expand, reduce, reduce_bias))
    layers = expand, expand_bias, reduce, reduce_bias
    if not runs_fused(input, needs="triton"):
        return reference.feed_forward(input, branch, *layers, eps)
    tensors = input.flatten(0, -3), branch.flatten(0, -3), *layers
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return _forward(*tensors, eps, keep)[0].view(input.shape)


def _launch_code(tokens: Tensor, expand: Tensor) -> ModuleType:
    return cpu if suits_own_kernel(tokens, expand) else steps


@torch.library.custom_op("unihead_ops::feed_forward", mutates_args=())
def _forward(
    input: Tensor,
    branch: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    eps: float,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what is `Kept`, which has no rows without `keep`."""
    layers = Layers(expand, expand_bias, reduce, reduce_bias)
    check_feed_forward(input, branch, *layers, eps, keep)
    output, kept = _launch_code(input, expand).forward(input, branch, layers, eps, keep)
    return output, *(kept or new_kept(input, expand, rows=0))


@torch.library.custom_op("unihead_ops::feed_forward_backward", mutates_args=())
def _backward(
    grad_output: Tensor, kept: list[Tensor], layers: list[Tensor], needs: list[bool]
) -> list[Tensor]:
    code = _launch_code(grad_output, layers[0])
    gradients = code.backward(grad_output, Kept(*kept), Layers(*layers), needs)
    wanted = [gradient if need else None for gradient, need in zip(gradients, needs, strict=True)]
    return finish_gradients(wanted, [grad_output, *layers])


@_forward.register_fake
def _fake_forward(input: Tensor, branch: Any, expand: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    check_feed_forward(input, branch, expand, *rest)
    rows = input.shape[0] if rest[-1] else 0
    return input.new_empty(input.shape), *new_kept(input, expand, rows)


@_backward.register_fake
def _fake_backward(grad: Tensor, kept: Any, layers: list[Tensor], needs: Any) -> list[Tensor]:
    return fake_gradients([grad, *layers], needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, branch, *layers, ctx.eps, ctx.has_kept = inputs
    ctx.save_for_backward(*layers, *(output[1:] if ctx.has_kept else (input, branch)))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # The zeros would be as large as what was kept.


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 8
    saved = list(ctx.saved_tensors)
    layers, kept = saved[:4], saved[4:]
    if not ctx.has_kept:  # A graph that was exported without gradients.
        kept = list(_forward(*kept, *layers, ctx.eps, True)[1:])
    needs = [any(ctx.needs_input_grad[:2]), *ctx.needs_input_grad[2:6]]
    grad_total, *of_layers = spread_gradients(_backward(grad_output, kept, layers, needs), needs)
    return grad_total, grad_total, *of_layers, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.feed_forward)
def _forward_flops(input: torch.Size, branch: Any, expand: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * input[0] * math.prod(expand)


@register_flop_formula(torch.ops.unihead_ops.feed_forward_backward)
def _backward_flops(grad: Any, kept: Any, layers: Any, needs: list[bool], **__: Any) -> int:
    needs_input, needs_expand, _, needs_reduce, _ = needs
    products = 1 + needs_input + needs_expand + needs_reduce
    return _forward_flops(grad, None, layers[0]) // 2 * products
