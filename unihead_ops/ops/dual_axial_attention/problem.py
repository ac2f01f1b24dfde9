"""What the operator hands to a device's launch code."""

from typing import NamedTuple

from torch import Tensor

CAB_TAPS = 9


class Problem(NamedTuple):
    """The inputs of both passes. The last dimension of each tensor is contiguous."""

    q: Tensor  # (B, S, 2, heads, D)
    k: Tensor  # (B, S, 2, heads, D)
    v: Tensor  # (B, S, heads, D)
    cab_taps: Tensor | None  # (2, 9, heads·D), contiguous
    sizes: list[int]
    scale: float
    stripe: int


class Gradients(NamedTuple):
    """Where the backward pass writes. One that is not wanted is None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
