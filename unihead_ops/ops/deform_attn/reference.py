"""Multi-scale deformable attention in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.deform_attn.table import Shapes


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int | None = None,
) -> Tensor:
    """The eager form of `unihead_ops.ms_deform_attn`: one `grid_sample` for each level."""
    levels, points = attention_weights.shape[3:]
    locations, weights = sampling_locations.flatten(3, 4), attention_weights.flatten(3)
    return attend(value, spatial_shapes, locations, weights, [points] * levels)


def attend(
    value: Tensor, spatial_shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int]
) -> Tensor:
    """Attention to `(B, Q, heads, samples)` samples, of which each level has its `points`."""
    batch, _, heads, head_size = value.shape
    shapes = _as_list(spatial_shapes)
    real = wide_type(value)  # grid_sample wants one type, and positions must stay precise.

    # grid_sample does not say what NaN or infinity samples. So far-off locations come near, and a
    # NaN goes into its sample's weight.
    grids = (2 * locations.to(real) - 1).clamp(-3, 3)
    weights = weights.to(real).masked_fill(grids.isnan().any(-1), torch.nan)
    grids = grids.nan_to_num(-3)

    output: Tensor | int = 0
    for (height, width), level, grid, level_weights in zip(
        shapes,
        value.to(real).split([h * w for h, w in shapes], dim=1),
        grids.transpose(1, 2).flatten(0, 1).split(list(points), dim=2),
        weights.transpose(1, 2).flatten(0, 1).split(list(points), dim=2),
        strict=True,
    ):
        maps = level.permute(0, 2, 3, 1).reshape(batch * heads, head_size, height, width)
        samples = grid_sample(maps, grid, align_corners=False)
        output = output + (samples * level_weights[:, None]).sum(-1)
    assert isinstance(output, Tensor)
    output = output.reshape(batch, heads * head_size, locations.shape[1])
    return output.transpose(1, 2).contiguous().to(value.dtype)


def locate(
    reference: Tensor, offsets: Tensor, spatial_shapes: Shapes, points: Sequence[int]
) -> Tensor:
    """Turns offsets `(B, Q, heads, samples, 2)` around points or boxes into locations."""
    real = torch.promote_types(wide_type(reference), offsets.dtype)
    locations = []
    for level, level_offsets in enumerate(offsets.to(real).split(list(points), dim=3)):
        around = reference[:, :, None, level, None].to(real)
        if reference.shape[-1] == 4:
            shift = level_offsets * around[..., 2:] / (2 * points[level])
        else:
            height, width = spatial_shapes[level]
            shift = torch.stack([level_offsets[..., 0] / width, level_offsets[..., 1] / height], -1)
        locations.append(around[..., :2] + shift)
    return torch.cat(locations, dim=3)


def _as_list(shapes: Shapes) -> Sequence[Sequence[int]]:
    if not isinstance(shapes, Tensor):
        return shapes
    # TorchScript's tracer follows a size only while it stays a tensor.
    sizes: list[Any] = list(shapes) if torch.jit.is_tracing() else shapes.tolist()
    return sizes
