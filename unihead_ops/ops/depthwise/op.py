"""The function, and the custom operators that carry it out."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import refuse_double_backward
from unihead_ops.ops._tensors import wide_type
from unihead_ops.ops.depthwise import launch, reference
from unihead_ops.ops.depthwise.checks import check_depthwise


def depthwise(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    sizes: list[int],
    *,
    moments: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gelu: bool = False,
    running: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises, convolves, applies GELU and measures, each level by itself, in one pass.

    BatchNorm cannot start until all of a level is known. So it is cut in two: one link measures
    its output, and the next link applies those moments as it reads.

    Args:
        input: `(B, S, C)` tokens, with at least one in every level. With a whole fraction of
            the channels, it stands for that many copies side by side.
        weight, bias: `(C, 1, 1, 1)` or `(C, 1, 3, 3)`, and `(C,)`. The padding is zeros.
        moments: `(2, levels, C)`: the means and inverse deviations that normalise the input.
        scale, shift: `(C,)`, both or neither, applied after that.
        running: `(2, C)`: BatchNorm's running mean and variance. With them, the output of the
            GELU is measured. A level that has only one value takes its moments from them.

    Returns:
        The output, its moments, and the running values after one step for each level in turn.
        The last two are empty without `running`.
    """
    form = _forward if runs_fused(input, needs="triton") else reference.depthwise
    return form(input, weight, bias, moments, scale, shift, running, sizes, gelu, momentum, eps)


@torch.library.custom_op("unihead_ops::depthwise", mutates_args=())
def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    running: Tensor | None,
    sizes: list[int],
    gelu: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = input, weight, bias, moments, scale, shift, running, sizes, gelu, momentum, eps
    check_depthwise(*arguments)
    return launch.forward(*arguments)


_backward = torch.library.custom_op(
    "unihead_ops::depthwise_backward", launch.backward, mutates_args=()
)


@_forward.register_fake
def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_depthwise(input, *arguments)
    running, sizes = arguments[5:7]
    output = input.new_empty(*input.shape[:2], arguments[0].shape[0])
    return output, *launch.new_statistics(output, sizes, running)


@_backward.register_fake
def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    input, weight, *_, sizes, _ = arguments[3:]
    shape = len(sizes) // 2, weight.shape[-1] ** 2 + 5, weight.shape[0]
    return input.new_empty(input.shape), input.new_empty(shape, dtype=wide_type(input))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *link, running, ctx.sizes, ctx.gelu, _, _ = inputs
    _, output_moments, new_running = output
    ctx.measures = running is not None
    ctx.save_for_backward(output_moments, *link)
    ctx.mark_non_differentiable(new_running)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_output: Tensor | None, grad_moments: Tensor | None, _: Any
) -> tuple[Tensor | None, ...]:
    output_moments, input, weight, *rest = ctx.saved_tensors
    if grad_output is None:
        grad_output = input.new_zeros(*input.shape[:2], weight.shape[0])
    grad_input, sums = _backward(
        grad_output,
        grad_moments if ctx.measures else None,
        *(output_moments, input, weight, *rest),
        ctx.sizes,
        ctx.gelu,
    )
    totals = sums[:, :-2].sum(0)
    grad_bias, grad_scale, grad_shift = totals[-3:].unbind()
    gradients = (
        grad_input,
        totals[:-3].T.flatten().view(weight.shape),  # With the strides that DDP expects.
        grad_bias,
        sums[:, -2:].transpose(0, 1),
        grad_scale,
        grad_shift,
    )
    needs = ctx.needs_input_grad[:6]
    return *(g if need else None for g, need in zip(gradients, needs, strict=True)), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.depthwise)
def _forward_flops(input: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * input[0] * input[1] * math.prod(weight)


@register_flop_formula(torch.ops.unihead_ops.depthwise_backward)
def _backward_flops(*arguments: Any, **_: Any) -> int:
    return 2 * _forward_flops(*arguments[3:])
