"""The level table: each level's size, where it starts in `value`, and how many points it has."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unihead_ops._core.checks import check_map_size
from unihead_ops._core.levels import level_shapes
from unihead_ops._core.tensors import cast

Shapes = Tensor | Sequence[Sequence[int]]


class LevelTable(NamedTuple):
    """Named as the fields of DeformAttnParams, so that `_asdict()` goes straight to a launch."""

    levels: list[int]  # The flat [H0, W0, …], which is empty if `shapes` is given.
    shapes: Tensor | None
    starts: Tensor | None
    points: list[int]

    @classmethod
    def of(cls, call: Any) -> "LevelTable":
        """Checks whatever is on the host. What is on a GPU is never read back."""
        sizes, shapes, starts = call.sizes, call.shapes, call.starts
        if shapes is not None and shapes.is_cpu:
            sizes, shapes = shapes.flatten().tolist(), None
        if shapes is None:
            _check_sizes(call.value, sizes, starts)
        if starts is not None and starts.is_cpu:
            starts = None  # It can only say that the levels follow one another.
        return cls(sizes, cast(shapes, torch.int64), cast(starts, torch.int64), call.points)


def _check_sizes(value: Tensor, sizes: list[int], starts: Tensor | None) -> None:
    shapes = level_shapes(sizes)
    for height, width in shapes:
        check_map_size("a level of spatial_shapes", height, width)
    *expected_starts, pixels = accumulate((h * w for h, w in shapes), initial=0)
    if pixels != value.shape[1]:
        raise ValueError(
            f"spatial_shapes is {shapes}, which has {pixels} pixels; "
            f"expected {value.shape[1]}, as value has"
        )
    if starts is not None and starts.is_cpu and starts.tolist() != expected_starts:
        raise ValueError(f"level_start_index is {starts.tolist()}; expected {expected_starts}")
