"""The functions, and two custom operators, each of which gives the other's gradient."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import backend_for, runs_fused
from unihead_ops.ops._tensors import wide_type
from unihead_ops.ops.level_products import cpu, reference
from unihead_ops.ops.level_products.checks import check_level_linear, check_level_outer


def level_gram(tokens: Tensor, sizes: list[int]) -> Tensor:
    """`Σ x xᵀ` over each image's level of `(B, S, C)` tokens: `(B, levels, C, C)`, in float32."""
    if not runs_fused(tokens, needs="triton"):
        return reference.level_gram(tokens, sizes)
    return _outer(tokens, None, sizes)


def level_linear(tokens: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    """Each of `(B, S, K)` tokens times its own of `(B, levels, M, K)` float32 matrices."""
    if not runs_fused(tokens, needs="triton"):
        return reference.level_linear(tokens, matrices, sizes)
    return _linear(tokens, matrices.to(wide_type(tokens)), sizes)


def _launch_code(tokens: Tensor) -> ModuleType:
    if not backend_for(tokens).is_gpu:
        return cpu
    from unihead_ops.ops.level_products import gpu

    return gpu


@torch.library.custom_op("unihead_ops::level_outer", mutates_args=())
def _outer(left: Tensor, right: Tensor | None, sizes: list[int]) -> Tensor:
    """`Σ left rightᵀ` for each image and level. Without `right`, it is `left` again."""
    check_level_outer(left, right, sizes)
    return _launch_code(left).outer(left, right, sizes)


@torch.library.custom_op("unihead_ops::level_linear", mutates_args=())
def _linear(input: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    check_level_linear(input, matrices, sizes)
    return _launch_code(input).linear(input, matrices, sizes)


@_outer.register_fake
def _fake_outer(left: Tensor, right: Tensor | None, sizes: list[int]) -> Tensor:
    check_level_outer(left, right, sizes)
    images, _, width = left.shape
    columns = width if right is None else right.shape[2]
    return left.new_empty(images, len(sizes) // 2, width, columns, dtype=wide_type(left))


@_linear.register_fake
def _fake_linear(input: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    check_level_linear(input, matrices, sizes)
    return input.new_empty(*input.shape[:2], matrices.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.sizes = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_outer(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    if right is None:
        return _linear(left, grad + grad.mT, ctx.sizes), None, None
    return _linear(right, grad, ctx.sizes), _linear(left, grad.mT, ctx.sizes), None


def _differentiate_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, matrices = ctx.saved_tensors
    needs_input, needs_matrices = ctx.needs_input_grad[:2]
    grad_input = _linear(grad, matrices.mT, ctx.sizes) if needs_input else None
    return grad_input, _outer(grad, input, ctx.sizes) if needs_matrices else None, None


_outer.register_autograd(_differentiate_outer, setup_context=_save)
_linear.register_autograd(_differentiate_linear, setup_context=_save)


@register_flop_formula(torch.ops.unihead_ops.level_outer)
def _outer_flops(left: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * left[0] * left[1] * out_shape[2] * out_shape[3]


@register_flop_formula(torch.ops.unihead_ops.level_linear)
def _linear_flops(input: torch.Size, matrices: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * input[0] * input[1] * matrices[2] * matrices[3]
