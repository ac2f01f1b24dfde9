"""The arguments of deformable attention, their checks, and the output's shape.

table.py checks the numbers in the level table.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from unihead_ops._core.checks import check_floats, check_given, check_shape
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.levels import level_shapes
from unihead_ops._core.passes import Allocate
from unihead_ops.ops.deform_attn.table import Shapes


class Call(NamedTuple):
    """As for `deform_attn_samples`, or without `points` as for `ms_deform_attn`.

    The levels' heights and widths are in `shapes` or `sizes`.
    """

    value: Tensor
    locations: Tensor
    weights: Tensor
    reference: Tensor | None
    shapes: Tensor | None
    starts: Tensor | None
    sizes: list[int]
    points: list[int]


class BackwardCall(NamedTuple):
    grad_output: Tensor
    value: Tensor
    locations: Tensor
    weights: Tensor
    reference: Tensor | None
    shapes: Tensor | None
    starts: Tensor | None
    sizes: list[int]
    points: list[int]
    needs: list[bool]


AnyCall = TypeVar("AnyCall", Call, BackwardCall)


def outputs(call: Call, allocate: Allocate) -> Tensor:
    batch, _pixels, heads, head_size = call.value.shape
    return allocate(call.value, (batch, call.locations.shape[1], heads * head_size))


def on_one_axis(call: AnyCall) -> AnyCall:
    """The call as the kernels take it, with all of a query's samples on one axis."""
    if call.points:
        return call
    levels, points = call.weights.shape[3:]
    locations, weights = call.locations.flatten(3, 4), call.weights.flatten(3)
    return call._replace(locations=locations, weights=weights, points=[points] * levels)


def as_given(call: BackwardCall, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients of `on_one_axis(call)`, in the shapes and types of the call's own tensors."""
    pairs = zip(gradients, call[1:4], strict=True)
    return finish_gradients(
        [x if x is None else x.reshape(like.shape) for x, like in pairs], call[1:4]
    )


def check(call: Call) -> None:
    value, locations, weights, reference, shapes, starts, sizes, points = call
    if len(sizes) % 2 or (shapes is None) == (not sizes):
        raise ValueError(
            f"sizes is {sizes}; expected a height and a width for each level, "
            "or nothing if shapes is given"
        )
    table = level_shapes(sizes) if shapes is None else shapes
    if points or reference is not None:
        check_ragged_samples(value, table, starts, locations, weights, points, reference)
    else:
        check_even_samples(value, table, starts, locations, weights)


def flat_sizes(shapes: Sequence[Sequence[int]]) -> list[int]:
    if not isinstance(shapes, Sequence) or not all(
        hasattr(shape, "__len__") and len(shape) == 2 for shape in shapes
    ):
        raise TypeError(f"spatial_shapes is {shapes!r}; expected a tensor or a list of (H, W)")
    return [size for shape in shapes for size in shape]


def check_even_samples(
    value: Tensor, shapes: Shapes, starts: Tensor | None, locations: Tensor, weights: Tensor
) -> None:
    """For the arguments of `ms_deform_attn`, where every level has the same number of points."""
    _check_samples(value, locations, weights, ("levels", "points"))
    _check_table(value, shapes, starts)
    if len(shapes) != weights.shape[3]:
        raise ValueError(
            f"spatial_shapes has {len(shapes)} levels; "
            f"expected {weights.shape[3]}, as sampling_locations has"
        )


def check_ragged_samples(
    value: Tensor,
    shapes: Shapes,
    starts: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    reference: Tensor | None,
) -> None:
    """For samples on one axis, of which each level has its own number, `points`."""
    _check_samples(value, locations, weights, (sum(points),))
    _check_table(value, shapes, starts)
    if len(points) != len(shapes) or min(points) < 1:
        raise ValueError(f"points is {points}; expected {len(shapes)} positive counts, one a level")
    if reference is not None:
        _check_reference(value, reference, locations.shape[1], len(points))


def _check_samples(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    sample_axes: Sequence[int | str],
) -> None:
    """`sample_axes` is the shape of one query's samples of one head."""
    check_given(sampling_locations=locations, attention_weights=weights)
    check_floats(value=value, sampling_locations=locations, attention_weights=weights)
    check_shape("value", value, ("batch", "pixels", "heads", "head size"))
    batch, _, heads, _ = value.shape
    check_shape("sampling_locations", locations, (batch, "queries", heads, *sample_axes, 2))
    check_shape("attention_weights", weights, locations.shape[:-1])
    if locations.shape[3] == 0 or locations.shape[-2] == 0:
        raise ValueError(
            f"sampling_locations has shape {tuple(locations.shape)}; "
            "expected at least one level and one point"
        )


def _check_reference(value: Tensor, reference: Tensor, queries: int, levels: int) -> None:
    check_floats(value=value, reference_points=reference)
    coordinates = 4 if reference.ndim > 0 and reference.shape[-1] == 4 else 2
    check_shape("reference_points", reference, (value.shape[0], queries, levels, coordinates))


def _check_table(value: Tensor, shapes: Shapes, starts: Tensor | None) -> None:
    if isinstance(shapes, Tensor):
        _check_integers("spatial_shapes", shapes, value, ("levels", 2))
    if starts is not None:
        _check_integers("level_start_index", starts, value, (len(shapes),))


def _check_integers(name: str, table: Tensor, value: Tensor, shape: Sequence[int | str]) -> None:
    if not isinstance(table, Tensor):
        raise TypeError(f"{name} is a {type(table).__name__}; expected a tensor")
    if table.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} has type {table.dtype}; expected int64 or int32")
    if not table.is_cpu and table.device != value.device:
        raise ValueError(f"{name} is on {table.device}; expected the CPU or {value.device}")
    check_shape(name, table, shape)
