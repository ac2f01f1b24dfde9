"""A pyramid as one tensor of tokens, `(B, S, C)`: each image's levels in turn, row by row.

Its `sizes` are the flat list `[H0, W0, H1, W1, …]`, which an operator's schema can carry.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LEVELS = 16  # Also kMaxLevels in csrc/common/levels.h.


def why_too_many_levels(levels: int) -> str | None:
    if levels <= MAX_LEVELS:
        return None
    return f"there are {levels} levels, and a kernel takes at most {MAX_LEVELS}"


def level_shapes(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return [(sizes[i], sizes[i + 1]) for i in range(0, len(sizes), 2)]


def level_tokens(sizes: Sequence[int]) -> list[int]:
    return [height * width for height, width in level_shapes(sizes)]


def level_sizes(levels: Sequence[Tensor]) -> list[int]:
    return [size for level in levels for size in level.shape[2:]]


def to_tokens(levels: Sequence[Tensor]) -> Tensor:
    """Joins NCHW levels. One level gives a view where its strides allow."""
    if len(levels) == 1:
        return levels[0].flatten(2).transpose(1, 2)
    return torch.cat([level.flatten(2).transpose(1, 2) for level in levels], dim=1)


def to_levels(tokens: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Views each level as NCHW."""
    shapes = level_shapes(sizes)
    parts = tokens.split([h * w for h, w in shapes], dim=1) if len(shapes) > 1 else [tokens]
    return [
        part.unflatten(1, shape).permute(0, 3, 1, 2)
        for part, shape in zip(parts, shapes, strict=True)
    ]
