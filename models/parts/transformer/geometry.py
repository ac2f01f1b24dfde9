"""Where each token of a padded pyramid lies, and sine codes for positions."""

import math
from collections.abc import Iterator, Sequence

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
        # Each level's columns, then its rows. Launches are few if all axes go in one tensor.
        self._cells = [cells for height, width in self.shapes for cells in (width, height)]
        device, (own_width, own_height) = batch.extents.device, batch.extents[:, None].chunk(2, -1)
        inside = [
            (torch.arange(full, device=device) < own).float()
            for full, own in ((full_width, own_width), (full_height, own_height))
        ]
        lengths = [
            F.interpolate(inside[axis % 2], cells).sum(-1) for axis, cells in enumerate(self._cells)
        ]
        ratios = torch.cat(lengths, 1) / constant(self._cells, device)
        self.valid_ratios = ratios.unflatten(1, (-1, 2))
        self._box_ratios = torch.cat([self.valid_ratios] * 2, -1)[:, None]
        self._axes = torch.cat(
            [
                (torch.arange(cells, device=device) + 0.5) / length
                for cells, length in zip(self._cells, lengths, strict=True)
            ],
            1,
        )
        levels_xy = self._spread(self._axes[..., None])
        self.centres = torch.cat([torch.cat(xy, -1).flatten(1, 2) for xy in levels_xy], 1)
        self.padding = (self.centres > 1).any(-1) if batch.maybe_padded else None

    def _spread(self, on_axes: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each level, the `(B, H, W, C)` values of each cell's column, and those of its row."""
        axes = on_axes.split_with_sizes(self._cells, 1)
        for columns, rows in zip(axes[::2], axes[1::2], strict=True):
            yield torch.broadcast_tensors(columns[:, None], rows[:, :, None])

    def position_code(self, level_embedding: Tensor) -> Tensor:
        """`(B, S, WIDTH)`: the code of each token's row, then column, plus that of its level."""
        levels = zip(self._spread(sine_code(self._axes)), level_embedding, strict=True)
        codes = [torch.cat([y, x], -1).flatten(1, 2) + embedding for (x, y), embedding in levels]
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
        return references[:, :, None] * self._box_ratios[..., : references.shape[-1]]
