"""The operators' forward and backward passes as separate plain functions.

Foreign libraries wrap a compiled extension in their own `autograd.Function`. It saves the inputs,
and later calls the extension's backward pass on them, with no graph from the forward pass. Both
passes must see the same types, so autocast is off here. The backward operators trust their
arguments to be those of a forward pass, so here those are checked first.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import spread_gradients
from unihead_ops.ops._checks import check_floats, check_shape
from unihead_ops.ops._levels import MAX_LEVELS, to_levels, to_tokens
from unihead_ops.ops.deform_attn import ms_deform_attn
from unihead_ops.ops.deform_attn.checks import check_ragged_samples, check_samples
from unihead_ops.ops.deform_conv import deform_conv2d
from unihead_ops.ops.deform_conv.checks import check_arguments

# Stride, padding and dilation.
Window = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]


def conv_output(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return deform_conv2d(input, offset, weight, bias, *window, mask)


def conv_gradients(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    window: Window,
    needs: list[bool],
) -> list[Tensor]:
    """Of the gradients for `input`, `offset`, `mask` and `weight`, those that `needs` flags."""
    check_arguments(input, offset, weight, None, *window, mask)
    _check_gradient(grad_output, input, (len(input), len(weight), *offset.shape[2:]))
    if not runs_fused(input, needs="cuda"):

        def forward(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor) -> Tensor:
            return conv_output(input, offset, mask, weight, None, window)

        return recomputed_gradients(forward, [input, offset, mask, weight], needs, grad_output)

    maps = [None if x is None else to_tokens([x]) for x in (grad_output, input, offset, mask)]
    backward = torch.ops.unihead_ops.deform_conv_backward
    gradients = backward(*maps, weight, input.shape[2:], *window, needs)
    *grad_tokens, grad_weight = spread_gradients(gradients, needs)
    grad_maps = [
        to_levels(gradient, like.shape[2:])[0]
        for gradient, like in zip(grad_tokens, (input, offset, offset), strict=True)
        if gradient is not None
    ]
    return grad_maps if grad_weight is None else [*grad_maps, grad_weight]


def attention_output(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int | None = None,
) -> Tensor:
    with torch.autocast(value.device.type, enabled=False):
        return ms_deform_attn(value, shapes, starts, locations, weights)


def attention_gradients(
    grad_output: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
) -> list[Tensor]:
    """The gradients for `value`, `locations` and `weights`."""
    check_samples(value, locations, weights, ("levels", "points"))
    levels, points = weights.shape[3:]
    samples, counts = (locations.flatten(3, 4), weights.flatten(3)), [points] * levels
    check_ragged_samples(value, shapes, starts, *samples, counts, None)
    _check_gradient(grad_output, value, (*locations.shape[:2], value.shape[2] * value.shape[3]))
    needs = [True] * 3
    if not runs_fused(value, needs="cuda") or levels > MAX_LEVELS:

        def forward(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
            return attention_output(value, shapes, starts, locations, weights)

        gradients = recomputed_gradients(forward, [value, locations, weights], needs, grad_output)
        return [gradient.contiguous() for gradient in gradients]

    grad_value, *grad_samples = torch.ops.unihead_ops.deform_attn_backward(
        grad_output, value, *samples, None, shapes, starts, [], counts, needs
    )
    return [grad_value, *(gradient.unflatten(3, (levels, points)) for gradient in grad_samples)]


def _check_gradient(grad_output: Tensor, input: Tensor, output_shape: Sequence[int]) -> None:
    check_floats(input=input, grad_output=grad_output)
    check_shape("grad_output", grad_output, output_shape)


@torch.enable_grad()
def recomputed_gradients(
    forward: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor]:
    """Runs `forward` again, and differentiates it for the inputs that `needs` flags."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_(need)
        for tensor, need in zip(inputs, needs, strict=True)
    ]
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    return list(torch.autograd.grad(forward(*leaves), wanted, grad_output))
