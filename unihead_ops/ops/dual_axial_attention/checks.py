"""Argument checks of dual-axial attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_level_count,
    check_same_type,
    check_shape,
    check_tokens,
)

# On a GPU, one warp holds a head's tiles. Wider heads take the eager form.
MAX_GPU_HEAD_SIZE = 128


def check_dual_axial_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cab_weight: Tensor | None,
    cab_bias: Tensor | None,
    sizes: list[int],
    scale: float | None,
    stripe: int,
) -> None:
    """Without `k` and `v`, `q` is the whole projection."""
    if k is None and v is None:
        check_floats(q=q)
        check_tokens("q", q, sizes, 5, "heads", "head size")
    else:
        check_features(q, k, v, ("tokens",))
        check_tokens("q", q, sizes, 2, "heads", "head size")
    check_level_count(len(sizes) // 2)
    check_options(q, scale, stripe, cab_weight, cab_bias)
    if q.is_cuda and q.shape[-1] > MAX_GPU_HEAD_SIZE:
        raise ValueError(
            f"q has a head size of {q.shape[-1]}; the GPU kernels take at most {MAX_GPU_HEAD_SIZE}"
        )


def check_features(q: Tensor, k: Tensor | None, v: Tensor | None, map_axes: Sequence[str]) -> None:
    check_given(q=q, k=k, v=v)
    check_floats(q=q, k=k, v=v)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", *map_axes, 2, "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, (*q.shape[:-3], *q.shape[-2:]))


def check_options(
    q: Tensor, scale: float | None, stripe: int, cab_weight: Tensor | None, cab_bias: Tensor | None
) -> None:
    """`q` is any tensor of the features' device that ends in `(heads, D)`."""
    if scale is not None and not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"scale is a {type(scale).__name__}; expected a number or None")
    if not isinstance(stripe, (int, torch.SymInt)):
        raise TypeError(f"stripe is a {type(stripe).__name__}; expected an integer")
    if stripe < 1:
        raise ValueError(f"stripe is {stripe}; expected at least 1")
    if q.shape[-1] == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected a head size of at least 1")
    if cab_weight is None and cab_bias is not None:
        raise ValueError("cab_weight is None; expected a tensor, since cab_bias is given")
    channels = q.shape[-2] * q.shape[-1]
    check_floats(q=q, cab_weight=cab_weight, cab_bias=cab_bias)
    check_shape("cab_weight", cab_weight, (2, channels, 3, 3))
    check_shape("cab_bias", cab_bias, (2, channels))
