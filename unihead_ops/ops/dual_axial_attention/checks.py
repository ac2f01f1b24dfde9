"""Argument checks of dual-axial attention."""

import torch
from torch import Tensor

from unihead_ops.ops._checks import check_floats, check_given, check_same_type, check_shape


def check_features(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_given(q=q, k=k, v=v)
    check_floats(q=q, k=k, v=v)
    check_same_type(q=q, k=k, v=v)
    check_shape("q", q, ("batch", "height", "width", 2, "heads", "head size"))
    check_shape("k", k, q.shape)
    check_shape("v", v, (*q.shape[:3], *q.shape[4:]))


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
