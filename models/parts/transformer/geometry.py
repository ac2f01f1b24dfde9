"""Where each token of a padded pyramid lies, and sine codes for positions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from unihead_models.parts.inputs import ImageBatch, constant
from unihead_models.parts.layers import WIDTH


def sine_code(fractions: Tensor) -> Tensor:
    """`WIDTH / 2` alternating sines and cosines for each value in [0, 1], on a new last axis."""
    pairs = WIDTH // 4
    periods = 10000 ** (torch.arange(pairs, dtype=torch.float32, device=fractions.device) / pairs)
    angles = fractions[..., None] * (2 * math.pi) / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


class TokenLayout:
    """The `S` tokens of a batch: each level's cells, row by row.

    Attributes:
        shapes: Each level's `(H, W)`.
        valid_ratios: `(B, levels, 2)`: the unpadded share of each level's width and height.
        centres: `(B, S, 2)`: each token's `(x, y)` over its level's unpadded size.
        padding: `(B, S)`, true outside the image; `None` if no image is padded.
    """

    def __init__(self, levels: Sequence[Tensor], batch: ImageBatch) -> None:
        self.shapes = [(level.shape[2], level.shape[3]) for level in levels]
        full_height, full_width = batch.pixels.shape[2:]
        self._axes, unpadded = [], []
        for height, width in self.shapes:
            x, columns = _axis_centres(batch.extents[:, :1], full_width, width)
            y, rows = _axis_centres(batch.extents[:, 1:], full_height, height)
            self._axes.append((x, y))
            unpadded.append(torch.cat([columns, rows], -1))
        full = constant([(width, height) for height, width in self.shapes], batch.extents.device)
        self.valid_ratios = torch.stack(unpadded, 1) / full
        self.centres = torch.cat(
            [torch.cat(_over_cells(x[..., None], y[..., None]), -1) for x, y in self._axes], 1
        )
        self.padding = (self.centres > 1).any(-1) if batch.maybe_padded else None

    def position_code(self, level_embedding: Tensor) -> Tensor:
        """`(B, S, WIDTH)`: the code of each token's row, then column, plus that of its level."""
        codes = []
        for (x, y), embedding in zip(self._axes, level_embedding, strict=True):
            columns, rows = _over_cells(sine_code(x), sine_code(y))
            codes.append(torch.cat([rows, columns], -1) + embedding)
        return torch.cat(codes, 1).to(level_embedding.dtype)

    def priors(self) -> Tensor:
        """`(B, S, 4)`: a `(centre, size)` box on each token, whose side doubles with the level."""
        sides = [
            self.centres.new_full((height * width, 2), 0.05 * 2**level)
            for level, (height, width) in enumerate(self.shapes)
        ]
        return torch.cat([self.centres, torch.cat(sides).expand_as(self.centres)], -1)

    def on_each_level(self, references: Tensor) -> Tensor:
        """`(B, N, 2 or 4)` points or boxes over the image, as `(B, N, levels, …)` over each map."""
        ratios = self.valid_ratios.repeat(1, 1, references.shape[-1] // 2)
        return references[:, :, None] * ratios[:, None]


def _axis_centres(own: Tensor, full: int, cells: int) -> tuple[Tensor, Tensor]:
    """`(B, cells)` centres over the unpadded length, and that `(B, 1)` length in cells."""
    inside = (torch.arange(full, device=own.device) < own).float()
    length = F.interpolate(inside[:, None], cells).sum(-1)
    return (torch.arange(cells, device=own.device) + 0.5) / length, length


def _over_cells(columns: Tensor, rows: Tensor) -> list[Tensor]:
    """Spreads `(B, W, C)` and `(B, H, C)` over the `(B, H·W, C)` cells."""
    return [x.flatten(1, 2) for x in torch.broadcast_tensors(columns[:, None], rows[:, :, None])]
