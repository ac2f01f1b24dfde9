"""The function, and the custom operators that carry it out."""

from typing import Any

import torch
from torch import Tensor

from unihead_ops._runtime import runs_fused
from unihead_ops.ops._autograd import refuse_double_backward
from unihead_ops.ops._checks import check_shape
from unihead_ops.ops._tensors import wide_type
from unihead_ops.ops.layer_norm import launch, reference
from unihead_ops.ops.layer_norm.checks import check_layer_norm


def add_layer_norm(
    input: Tensor, branch: Tensor | None, *, eps: float, centre: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`input + branch`, and that sum brought to a mean of `centre` and a variance of one.

    The backward pass keeps only the second result, which the next layer keeps anyway.
    """
    check_shape("branch", branch, input.shape)  # The operator sees only rows.
    if not runs_fused(input, needs="triton"):
        return reference.add_layer_norm(input, branch, eps=eps, centre=centre)
    rows = input.flatten(0, -2), None if branch is None else branch.flatten(0, -2)
    # Through a copy of `input`, both gradients come to the kernel, which adds them for less.
    with_total = branch is not None or (torch.is_grad_enabled() and input.requires_grad)
    total, normal, _ = _forward(*rows, eps, centre, with_total)
    return total.view(input.shape) if with_total else input, normal.view(input.shape)


@torch.library.custom_op("unihead_ops::layer_norm", mutates_args=())
def _forward(
    input: Tensor, branch: Tensor | None, eps: float, centre: float, with_total: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_layer_norm(input, branch, eps, centre, with_total)
    return launch.forward(input, branch, eps, centre, with_total)


_backward = torch.library.custom_op(
    "unihead_ops::layer_norm_backward", launch.backward, mutates_args=()
)


@_forward.register_fake
def _fake_forward(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_layer_norm(input, *rest)
    total = input.new_empty(input.shape if rest[-1] else 0)
    inverse_deviation = input.new_empty(input.shape[0], dtype=wide_type(input))
    return total, input.new_empty(input.shape), inverse_deviation


@_backward.register_fake
def _fake_backward(grad_total: Any, grad_normal: Any, normal: Tensor, *_: Any) -> Tensor:
    return normal.new_empty(normal.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, branch, _, ctx.centre, ctx.with_total = inputs
    _, normal, inverse_deviation = output
    ctx.has_branch = branch is not None
    ctx.save_for_backward(normal, inverse_deviation)
    ctx.mark_non_differentiable(inverse_deviation)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_total: Tensor | None, grad_normal: Tensor | None, _: Any
) -> tuple[Tensor | None, ...]:
    grad = grad_total if ctx.with_total else None
    if grad_normal is not None:
        grad = _backward(grad, grad_normal, *ctx.saved_tensors, ctx.centre)
    return grad, grad if ctx.has_branch else None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)
