"""The arguments of the per-level matrix multiplications, their checks, and the results' shapes."""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_same_type,
    check_shape,
    check_tokens,
)
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import wide_type


class OuterCall(NamedTuple):
    """`Σ left rightᵀ` for each image and level. Without `right`, it is `left` again."""

    left: Tensor
    right: Tensor | None
    sizes: list[int]


class LinearCall(NamedTuple):
    input: Tensor
    matrices: Tensor
    sizes: list[int]


def outer_outputs(call: OuterCall, allocate: Allocate) -> Tensor:
    left, right, sizes = call
    images, _, rows = left.shape
    shape = images, len(sizes) // 2, rows, rows if right is None else right.shape[2]
    return allocate(left, shape, wide_type(left))


def linear_outputs(call: LinearCall, allocate: Allocate) -> Tensor:
    return allocate(call.input, (*call.input.shape[:2], call.matrices.shape[2]))


def check_outer(call: OuterCall) -> None:
    left, right, sizes = call
    check_floats(left=left, right=right)
    check_same_type(left=left, right=right)
    check_tokens("left", left, sizes, "channels")
    check_shape("right", right, (*left.shape[:2], "channels"))


def check_linear(call: LinearCall) -> None:
    input, matrices, sizes = call
    check_given(matrices=matrices)
    check_floats(input=input, matrices=matrices)
    check_tokens("input", input, sizes, "channels")
    batch, _, channels = input.shape
    check_shape("matrices", matrices, (batch, len(sizes) // 2, "out channels", channels))
