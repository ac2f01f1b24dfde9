"""Argument checks of the per-level matrix multiplications."""

from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_level_count,
    check_same_type,
    check_shape,
    check_tokens,
)


def check_level_outer(left: Tensor, right: Tensor | None, sizes: list[int]) -> None:
    check_floats(left=left, right=right)
    check_same_type(left=left, right=right)
    check_tokens("left", left, sizes, "channels")
    check_level_count(len(sizes) // 2)
    check_shape("right", right, (*left.shape[:2], "channels"))


def check_level_linear(input: Tensor, matrices: Tensor, sizes: list[int]) -> None:
    check_given(matrices=matrices)
    check_floats(input=input, matrices=matrices)
    check_tokens("input", input, sizes, "channels")
    batch, _, channels = input.shape
    levels = len(sizes) // 2
    check_level_count(levels)
    check_shape("matrices", matrices, (batch, levels, "out channels", channels))
