"""The cells of a feature pyramid, and the anchors on them.

Everything dense runs over all `A` candidates of an image at once, ordered by level, row, column
and anchor shape.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from unihead_models.parts.inputs import constant, round_up

STRIDES = (8, 16, 32, 64, 128)
SIZE_MULTIPLE = 32


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether a size may depend on its values: no GPU would be waited for, and no graph broken."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


@dataclass(frozen=True)
class AnchorShapes:
    """The anchors of one cell: each height-to-width ratio at each side, in strides."""

    sides: tuple[float, ...] = (8.0,)
    ratios: tuple[float, ...] = (1.0,)

    def __len__(self) -> int:
        return len(self.sides) * len(self.ratios)

    def boxes(self, device: torch.device) -> Tensor:
        """`(len(self), 4)` boxes around the origin, in strides."""
        stretch = constant(self.ratios, device).sqrt()[:, None, None]
        sizes = torch.cat([1 / stretch, stretch], -1) * constant(self.sides, device)[:, None]
        return torch.cat([-sizes, sizes], -1).flatten(0, 1) / 2


class Grid:
    """The `S` cells of one batch's pyramid.

    Attributes:
        counts: The number of cells on each level.
        cells: `(S, 2)` column and row of each cell on its level.
        strides: `(S, 1)`.
        points: `(S, 2)` `(x, y)` in pixels: each cell's corner, plus `offset` strides.
    """

    def __init__(self, levels: Sequence[Tensor], extents: Tensor, offset: float = 0.0) -> None:
        self._shapes = [(level.shape[3], level.shape[2]) for level in levels]
        self._extents = extents
        self.device = extents.device
        self.counts = [width * height for width, height in self._shapes]
        rows = torch.cat([self._list_cells(level) for level in range(len(levels))])
        self.cells, self.strides = rows[:, :2], rows[:, 2:]
        self.points = (self.cells + offset) * self.strides

    def _list_cells(self, level: int) -> Tensor:
        width, height = self._shapes[level]
        x = torch.arange(width, dtype=torch.float32, device=self.device).expand(height, -1)
        y = torch.arange(height, dtype=torch.float32, device=self.device)[:, None].expand_as(x)
        return torch.stack([x, y, torch.full_like(x, STRIDES[level])], -1).flatten(0, 1)

    def at(self, index: Tensor | slice) -> "Grid":
        """Some of the cells, for decoding their boxes. It has no levels to search."""
        part = copy.copy(self)
        part.cells, part.strides, part.points = (
            x[index] for x in (self.cells, self.strides, self.points)
        )
        return part

    def anchors(self, shapes: AnchorShapes) -> Tensor:
        """`(A, 4)` boxes centred on the points."""
        boxes = shapes.boxes(self.device) * self.strides[:, None]
        return (boxes + self.points.repeat(1, 2)[:, None]).flatten(0, 1)

    def _cells_across(self, strides: Tensor) -> Tensor:
        """`(B, N, 2)` columns and rows that each image covers, at `(N, 1)` strides."""
        return (round_up(self._extents, SIZE_MULTIPLE)[:, None] / strides).ceil()

    def valid(self) -> Tensor:
        """`(B, S)`: false at the cells that are there only because another image is larger."""
        return (self.cells < self._cells_across(self.strides)).all(-1)

    def around(self, points: Tensor, side: int, only_valid: bool = True) -> tuple[Tensor, Tensor]:
        """The `side` nearest columns by the `side` nearest rows, for `(B, G, 2)` points.

        An assigner that searches these needs no table of every object against every cell.

        Returns:
            `(B, G, levels, side²)` cell indices, and whether each is a real cell, since a level
            can be smaller than the window. Those that are not have index 0.
        """
        strides = constant(STRIDES, self.device)[:, None]
        shapes = constant(self._shapes, self.device, torch.int64)
        starts = constant([0, *accumulate(self.counts[:-1])], self.device, torch.int64)
        limit = self._cells_across(strides).long()[:, None] if only_valid else shapes
        first = (points[:, :, None] / strides).round().long() - side // 2
        first = torch.minimum(first, limit - side).clamp(min=0)
        lines = first[..., None] + torch.arange(side, device=self.device)
        x, y = lines.unbind(-2)
        real_x, real_y = (lines < limit[..., None]).unbind(-2)
        index = (starts[:, None] + y * shapes[:, :1])[..., None] + x[..., None, :]
        real = real_y[..., None] & real_x[..., None, :]
        return (index * real).flatten(-2), real.flatten(-2)
