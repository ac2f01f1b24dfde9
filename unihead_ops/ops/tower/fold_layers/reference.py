"""The folding in plain eager PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops._core.tensors import cast, wide_type
from unihead_ops.ops.tower.fold_layers.call import (
    CENTRE,
    CENTRED,
    NARROW,
    NORMED,
    RESIDUAL,
    RUNNING,
    STACKED,
    Call,
    Member,
    gives_bias,
    stacks_of,
)


def fold_layers(call: Call) -> list[Tensor]:
    results, wide = [], wide_type(call.like)
    for flags, eps, members in zip(
        call.flags, call.eps, stacks_of(call, call.tensors), strict=True
    ):
        stack = Member(*[_stacked(tensors, wide) for tensors in zip(*members, strict=True)])
        for result in _folded(stack, flags, eps)[: 1 + gives_bias(flags)]:
            result = result if flags & STACKED else result.flatten(0, 1)
            results.append(cast(result, call.like.dtype if flags & NARROW else wide))
    return results


def _stacked(tensors: Sequence[Any], dtype: torch.dtype) -> Any:
    if tensors[0] is None:
        return None
    return cast(tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors)), dtype)


def _folded(stack: Any, flags: int, eps: float) -> tuple[Any, Any]:
    weight, bias, scale, shift = stack
    if flags & RUNNING:
        weight = weight * (scale.detach() + eps).rsqrt()
        bias = bias - weight * shift.detach()
    elif flags & NORMED:
        moved = (weight * shift[:, None]).sum(-1)
        weight, bias = weight * scale[:, None], moved if bias is None else bias + moved
    if flags & CENTRED:
        weight = weight + (bias / (weight.shape[-1] * CENTRE) - weight.mean(-1))[..., None]
    if flags & RESIDUAL:
        weight = weight + F.pad(weight.new_ones(1, 1), [weight.shape[-1] // 2] * 4)
    return weight, bias
