"""Matrix multiplications in which every image and level has a matrix of its own."""

from unihead_ops.ops.tower.level_matmul.op import level_gram, level_linear

__all__ = ["level_gram", "level_linear"]
