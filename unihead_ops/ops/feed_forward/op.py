"""The function, and the custom operators that carry it out."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import fake_gradients, refuse_double_backward, spread_gradients
from unihead_ops.ops._checks import check_floats, check_shape
from unihead_ops.ops._tensors import cast
from unihead_ops.ops.feed_forward import launch, reference


def feed_forward(
    input: Tensor, expand: Tensor, expand_bias: Tensor, reduce: Tensor, reduce_bias: Tensor
) -> Tensor:
    """`reduce(gelu(expand(x)))` for each stream `x`, computed in the type of `input`.

    Args:
        input: `(…, streams, C)`.
        expand, expand_bias: `(streams, hidden, C)` and `(streams, hidden)`.
        reduce, reduce_bias: `(streams, C, hidden)` and `(streams, C)`.
    """
    check_floats(input=input, expand=expand, expand_bias=expand_bias, reduce=reduce)
    streams, channels = input.shape[-2:]
    check_shape("expand", expand, (streams, "hidden", channels))
    check_shape("expand_bias", expand_bias, expand.shape[:2])
    check_shape("reduce", reduce, expand.mT.shape)
    expand, reduce, reduce_bias = (cast(x, input.dtype) for x in (expand, reduce, reduce_bias))
    if not runs_fused(input, needs="triton"):
        expand_bias = cast(expand_bias, input.dtype)
        return reference.feed_forward(input, expand, expand_bias, reduce, reduce_bias)
    tensors = input.flatten(0, -3), expand, expand_bias, reduce, reduce_bias
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return _forward(*tensors, keep)[0].view(input.shape)


_forward = torch.library.custom_op("unihead_ops::feed_forward", launch.forward, mutates_args=())
_backward = torch.library.custom_op(
    "unihead_ops::feed_forward_backward", launch.backward, mutates_args=()
)


@_forward.register_fake
def _fake_forward(input: Tensor, expand: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    streams, width, _ = expand.shape
    kept_rows = input.shape[0] if rest[-1] else 0
    return input.new_empty(input.shape), input.new_empty(streams, kept_rows, width)


@_backward.register_fake
def _fake_backward(grad_output: Any, kept: Any, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:4], needs=arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # The zeros would be as large as what was kept.


def _differentiate(ctx: Any, grad_output: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 6
    *needs, needs_bias = ctx.needs_input_grad[:5]
    gradients = _backward(grad_output, *ctx.saved_tensors, needs) if any(needs) else []
    return *spread_gradients(gradients, needs), grad_output.sum(0) if needs_bias else None, None


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.feed_forward)
def _forward_flops(input: torch.Size, expand: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * input[0] * math.prod(expand)


@register_flop_formula(torch.ops.unihead_ops.feed_forward_backward)
def _backward_flops(grad: Any, kept: Any, input: Any, expand: Any, *rest: Any, **_: Any) -> int:
    needs_input, needs_expand, _needs_bias, needs_reduce = rest[-1]
    return _forward_flops(input, expand) // 2 * (1 + needs_input + needs_expand + needs_reduce)
