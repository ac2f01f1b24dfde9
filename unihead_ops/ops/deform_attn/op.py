"""The public functions, and the operator that carries them out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.examples import Draw
from unihead_ops._core.levels import level_shapes, why_too_many_levels
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.tensors import autocast, wide_type
from unihead_ops.ops.deform_attn.call import (
    BackwardCall,
    Call,
    check,
    flat_sizes,
    on_one_axis,
    outputs,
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
    samples = sampling_locations, attention_weights
    return OPERATOR(as_call(autocast(value), spatial_shapes, level_start_index, *samples, []))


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
    call = as_call(autocast(value), spatial_shapes, None, locations, weights, [*points], reference)
    # The kernels have no gradient for a reference. Only decoders want one, and they are small.
    if reference is not None and reference.requires_grad and torch.is_grad_enabled():
        OPERATOR.check_once(call)
        call = _located(call)
    return OPERATOR(call)


def as_call(
    value: Tensor,
    shapes: Shapes,
    starts: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    points: list[int],
    reference: Tensor | None = None,
) -> Call:
    if isinstance(shapes, Tensor):
        return Call(value, locations, weights, reference, shapes, starts, [], points)
    sizes = flat_sizes(shapes)
    return Call(value, locations, weights, reference, None, starts, sizes, points)


def _shapes(call: Call) -> Shapes:
    return level_shapes(call.sizes) if call.shapes is None else call.shapes


def _located(call: Call) -> Call:
    """The same call, with any offsets and logits turned into locations and weights."""
    if call.reference is None:
        return call
    locations = locate(call.reference, call.locations, _shapes(call), call.points)
    weights = call.weights.softmax(-1, dtype=wide_type(call.weights))
    return Call(call.value, locations, weights, None, *call[4:])


def _reference(call: Call) -> Tensor:
    call = on_one_axis(call)
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
        LevelTable.of(call)  # For its checks.
    call = _located(call)
    return attend(call.value, _shapes(call), call.locations, call.weights, call.points)


def _encoder_example(draw: Draw) -> Call:
    """Each pixel is a query, with offsets and logits for four points on each level."""
    shapes, heads = level_shapes(draw.sizes), 8
    samples = draw.batch, draw.pixels, heads, 4 * len(shapes)
    # Each reference is a pixel's centre, so that no sample is near one.
    sides = torch.tensor(shapes, dtype=torch.float32, device="cpu").flip(1)
    centres = (draw.normal(*samples[:2], 1, 2).sigmoid() * sides).floor() + 0.5
    return as_call(
        draw.tokens(heads, draw.channels // heads),
        shapes,
        None,
        draw.batched(draw.between_pixels(*samples, 2)),
        draw.batched(draw.normal(*samples)),
        [4] * len(shapes),
        draw.batched(centres / sides).detach(),
    )


def _decoder_example(draw: Draw) -> Call:
    """Few queries, with their locations and weights worked out already."""
    call = _located(_encoder_example(draw))
    locations, weights = (x[:, :100].detach().clone().requires_grad_() for x in call[1:3])
    return call._replace(locations=locations, weights=weights)


def _flops(call: Call | BackwardCall) -> int:
    """A multiply-add for each channel of each of a sample's four corners."""
    return 2 * 4 * call.weights.numel() * call.value.shape[3]


def _limit(call: Call) -> str | None:
    return why_too_many_levels(len(call.points) or call.weights.shape[3])


OPERATOR = Operator(
    name="deform_attn",
    title="ms_deform_attn",
    package=__package__,
    arguments=Call,
    check=check,
    outputs=outputs,
    reference=_reference,
    examples=[_encoder_example, _decoder_example],
    flops=_flops,
    implementations=[Kernels("cpu", limit=_limit), Kernels("cuda", limit=_limit)],
    is_empty=lambda call: _flops(call) == 0,
    backward=Backward(
        arguments=BackwardCall,
        gradients=("value", "locations", "weights"),
        flops=lambda call: _flops(call) * (call.needs[0] + any(call.needs[1:])),
    ),
)
