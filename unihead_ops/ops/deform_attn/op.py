"""The public function, and the custom operators that carry it out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._runtime import backend_for, runs_fused
from unihead_ops.ops._autograd import (
    fake_gradients,
    finish_gradients,
    refuse_double_backward,
    spread_gradients,
)
from unihead_ops.ops._buffers import new_result
from unihead_ops.ops._levels import MAX_LEVELS
from unihead_ops.ops._tensors import autocast, wide_type
from unihead_ops.ops.deform_attn import cpu, cuda
from unihead_ops.ops.deform_attn.checks import (
    check_deform_attn,
    check_ragged_samples,
    check_samples,
    check_table,
)
from unihead_ops.ops.deform_attn.reference import attend, locate
from unihead_ops.ops.deform_attn.table import LevelTable, Shapes


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int | None = None,
) -> Tensor:
    """Multi-scale deformable attention, with the signature of Deformable DETR's function.

    Args:
        value: `(B, S, heads, D)`, with the levels' `S = Σ H·W` pixels one after another.
        spatial_shapes: Each level's `(H, W)`, as a list or an `(L, 2)` tensor.
        level_start_index: `(L,)`, each level's first pixel, or None.
        sampling_locations: `(B, Q, heads, L, P, 2)`, as `(x, y)` with the map spanning 0 to 1.
        attention_weights: `(B, Q, heads, L, P)`.
        im2col_step: Ignored, since every batch size works.

    Returns:
        `(B, Q, heads·D)`, in the type of `value`.
    """
    check_samples(value, sampling_locations, attention_weights, ("levels", "points"))
    check_table(value, spatial_shapes, level_start_index)
    levels, points = attention_weights.shape[3:]
    if len(spatial_shapes) != levels:
        raise ValueError(
            f"spatial_shapes has {len(spatial_shapes)} levels; "
            f"expected {levels}, as sampling_locations has"
        )
    locations, weights = sampling_locations.flatten(3, 4), attention_weights.flatten(3)
    return _attend(value, spatial_shapes, level_start_index, locations, weights, [points] * levels)


def deform_attn_samples(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    reference: Tensor | None = None,
) -> Tensor:
    """Deformable attention with its own number of `points` on each level.

    `locations` is `(B, Q, heads, Σ points, 2)` and `weights` is `(B, Q, heads, Σ points)`. Given a
    `reference`, they are raw offsets and logits, and the kernel does the rest. The reference is
    `(B, Q, L, 2)` for points, which offsets move in pixels, or `(B, Q, L, 4)` for centres and
    sizes, which offsets move in units of half the size over the level's points.
    """
    check_ragged_samples(value, spatial_shapes, None, locations, weights, points, reference)
    return _attend(value, spatial_shapes, None, locations, weights, list(points), reference)


def _attend(
    value: Tensor,
    shapes: Shapes,
    starts: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    points: list[int],
    reference: Tensor | None = None,
) -> Tensor:
    value = autocast(value)
    fused = runs_fused(value, needs="cuda") and len(points) <= MAX_LEVELS
    # The kernels have no gradient for a reference. Only decoders want one, and they are small.
    if reference is not None and (
        not fused or (reference.requires_grad and torch.is_grad_enabled())
    ):
        locations = locate(reference, locations, shapes, points)
        weights, reference = weights.softmax(-1, dtype=wide_type(weights)), None
    as_tensor = shapes if isinstance(shapes, Tensor) else None
    sizes = [size for shape in shapes for size in shape] if as_tensor is None else []
    if fused:
        return _forward(value, locations, weights, reference, as_tensor, starts, sizes, points)
    if not torch.compiler.is_compiling():
        LevelTable.of(value, sizes, as_tensor, starts, points)  # For its checks.
    return attend(value, shapes, locations, weights, points)


def _output_shape(value: Tensor, locations: Tensor) -> tuple[int, ...]:
    batch, _pixels, heads, head_size = value.shape
    return batch, locations.shape[1], heads * head_size


@torch.library.custom_op("unihead_ops::deform_attn", mutates_args=())
def _forward(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    reference: Tensor | None,
    shapes: Tensor | None,
    starts: Tensor | None,
    sizes: list[int],
    points: list[int],
) -> Tensor:
    check_deform_attn(value, locations, weights, reference, shapes, starts, sizes, points)
    table = LevelTable.of(value, sizes, shapes, starts, points)
    output = new_result(value, _output_shape(value, locations))
    if output.numel() > 0:
        backend = backend_for(value)
        device = cuda if backend.is_gpu else cpu
        by_head = output.unflatten(2, value.shape[2:])
        device.forward(backend, table, value, locations, weights, reference, by_head)
    return output


@torch.library.custom_op("unihead_ops::deform_attn_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    reference: Tensor | None,
    shapes: Tensor | None,
    starts: Tensor | None,
    sizes: list[int],
    points: list[int],
    needs: list[bool],
) -> list[Tensor]:
    inputs = value, locations, weights
    if grad_output.numel() == 0:
        return [gradient.zero_() for gradient in fake_gradients(inputs, needs)]
    table = LevelTable.of(value, sizes, shapes, starts, points)
    backend = backend_for(value)
    device = cuda if backend.is_gpu else cpu
    by_head = grad_output.unflatten(2, value.shape[2:])
    return finish_gradients(
        device.backward(backend, table, by_head, *inputs, reference, needs), inputs
    )


@_forward.register_fake
def _fake_forward(value: Tensor, locations: Tensor, *rest: Any) -> Tensor:
    check_deform_attn(value, locations, *rest)
    return value.new_empty(_output_shape(value, locations))


@_backward.register_fake
def _fake_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:3], needs=arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.sizes, ctx.points = inputs[6:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:3])
    gradients = _backward(grad_output, *ctx.saved_tensors, ctx.sizes, ctx.points, needs)
    return *spread_gradients(gradients, needs), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
refuse_double_backward(_backward)


@register_flop_formula(torch.ops.unihead_ops.deform_attn)
def _forward_flops(value: torch.Size, locations: torch.Size, *_: Any, **__: Any) -> int:
    """A multiply-add for each channel of each of a sample's four corners."""
    batch, queries, heads, samples, _xy = locations
    return 2 * 4 * batch * queries * heads * samples * value[3]


@register_flop_formula(torch.ops.unihead_ops.deform_attn_backward)
def _backward_flops(grad_output: Any, *arguments: Any, **_: Any) -> int:
    needs_value, *needs_samples = arguments[-1]
    return _forward_flops(*arguments) * (needs_value + any(needs_samples))
