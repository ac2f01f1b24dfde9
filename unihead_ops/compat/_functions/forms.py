"""The signatures and layouts in which other libraries write our operators.

One name hides several layouts, so a name only says which forms are worth trying.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unihead_ops._core.examples import Draw
from unihead_ops.compat._passes import dcnv3_output
from unihead_ops.ops.deform_attn import deform_attn_samples, ms_deform_attn
from unihead_ops.ops.deform_attn.table import Shapes
from unihead_ops.ops.deform_conv import deform_conv2d


@dataclass(frozen=True)
class Form:
    """A way to call an operator.

    Attributes:
        compute: Takes a call's leading arguments by position. It raises TypeError or ValueError
            for a call that it cannot stand in for.
        example: Makes those arguments, with samples both on and off the map.
        options: The later parameters that `compute` knows by name, each with a value to try.
    """

    compute: Callable[..., Tensor]
    example: Callable[[Draw], tuple[Any, ...]]
    options: Mapping[str, Any] = field(default_factory=dict)


_SHAPES = [(5, 7), (3, 4)]
_BATCH, _QUERIES, _HEADS, _HEAD_SIZE, _POINTS = 2, 11, 3, 8, 4


def _attention_example(draw: Draw) -> tuple[Any, ...]:
    shapes = torch.tensor(_SHAPES)
    samples = _BATCH, _QUERIES, _HEADS, len(_SHAPES), _POINTS
    value = draw.normal(_BATCH, sum(h * w for h, w in _SHAPES), _HEADS, _HEAD_SIZE)
    locations = (draw.between_pixels(*samples, 2) + 2.5) / shapes.flip(1)[:, None]
    return value, shapes, locations, draw.normal(*samples)


def _attend(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Deformable DETR's."""
    return ms_deform_attn(value, shapes, None, locations, weights)


def _merged_example(draw: Draw) -> tuple[Any, ...]:
    value, shapes, locations, weights = _attention_example(draw)
    return value, shapes, locations.flatten(3, 4), weights.flatten(3)


def _attend_merged(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Ultralytics', with levels and points on one axis."""
    points = [weights.shape[-1] // len(shapes)] * len(shapes)
    return deform_attn_samples(value, shapes, locations, weights, points)


def _pixels_last_example(draw: Draw) -> tuple[Any, ...]:
    value, shapes, locations, weights = _attention_example(draw)
    return value.permute(0, 2, 3, 1).contiguous(), shapes, locations, weights.flatten(3)


def _attend_pixels_last(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    value_spatial_shapes_hw: Shapes | None = None,
) -> Tensor:
    """RF-DETR's, whose value is `(B, heads, D, S)`. In export, its locations have five axes."""
    shapes = shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return _attend_merged(value.permute(0, 3, 1, 2), shapes, locations.flatten(3, -2), weights)


def _ragged_example(draw: Draw) -> tuple[Any, ...]:
    value, shapes, locations, weights = _merged_example(draw)
    return value, shapes, locations[:, :, :, :-1], weights[..., :-1], [_POINTS, _POINTS - 1]


def _level_list_example(draw: Draw) -> tuple[Any, ...]:
    value, *others = _ragged_example(draw)
    return value.permute(0, 2, 3, 1).split([h * w for h, w in _SHAPES], dim=3), *others


def _attend_level_list(
    levels: Sequence[Tensor], shapes: Shapes, locations: Tensor, weights: Tensor, points: list[int]
) -> Tensor:
    """D-FINE's, with a `(B, heads, D, H·W)` value for each level.

    Joining them would cost more than a decoder's few samples do.
    """
    samples = zip(locations.split(points, dim=3), weights.split(points, dim=3), strict=True)
    outputs = [
        _attend_merged(level.permute(0, 3, 1, 2), shapes[index : index + 1], *level_samples)
        for index, (level, level_samples) in enumerate(zip(levels, samples, strict=True))
    ]
    return torch.stack(outputs).sum(0, dtype=outputs[0].dtype)


def _dcnv3_example(draw: Draw) -> tuple[Any, ...]:
    return _dcnv3_arguments(draw, taps=6, window=(3, 2, 2, 1, 1, 1, 1, 2), size=(4, 9))


def _centreless_example(draw: Draw) -> tuple[Any, ...]:
    return *_dcnv3_arguments(draw, taps=8, window=(3, 3, 1, 1, 1, 1, 1, 1), size=(7, 9)), 1


def _dcnv3_arguments(
    draw: Draw, taps: int, window: Sequence[int], size: Sequence[int]
) -> tuple[Any, ...]:
    groups, scale = 3, 2.0
    input = draw.normal(_BATCH, 7, 9, groups * _HEAD_SIZE)
    offset = draw.between_pixels(_BATCH, *size, 2 * groups * taps) / scale
    mask = draw.normal(_BATCH, *size, groups * taps)
    return input, offset, mask, *window, groups, _HEAD_SIZE, scale


def _sample_dcnv3(input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
    """InternImage's. Some copies have a last argument, `remove_center`."""
    pad_h, pad_w = settings[4:6]
    if pad_h != pad_w:
        raise ValueError("this function pads each axis by the other's amount")
    return dcnv3_output(input, offset, mask, *settings[:11], None, *settings[11:])


def _convolution_example(draw: Draw) -> tuple[Any, ...]:
    input, weight, bias = draw.normal(_BATCH, 8, 7, 9), draw.normal(6, 4, 3, 2), draw.normal(6)
    offset, mask = draw.between_pixels(_BATCH, 24, 4, 7), draw.normal(_BATCH, 12, 4, 7)
    return input, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask


_ATTENTION = (
    Form(_attend, _attention_example),
    Form(_attend_merged, _merged_example),
    Form(_attend_pixels_last, _pixels_last_example, {"value_spatial_shapes_hw": _SHAPES}),
    Form(deform_attn_samples, _ragged_example),
    Form(_attend_level_list, _level_list_example),
)

FORMS: dict[str, Sequence[Form]] = {
    "deform_conv2d": [Form(deform_conv2d, _convolution_example)],
    "dcnv3_core_pytorch": [
        Form(_sample_dcnv3, _centreless_example),
        Form(_sample_dcnv3, _dcnv3_example),
    ],
    "deformable_attention_core_func": _ATTENTION,
    "deformable_attention_core_func_v2": _ATTENTION,
    "ms_deform_attn_core_pytorch": _ATTENTION,
    "multi_scale_deformable_attn_pytorch": _ATTENTION,
}
