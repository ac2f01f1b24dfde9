"""The per-level matrix multiplications in plain eager PyTorch."""

import torch
from torch import Tensor

from unihead_ops._core.levels import level_tokens
from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.tower.level_matmul.call import LinearCall, OuterCall


def level_outer(call: OuterCall) -> Tensor:
    real, counts = wide_type(call.left), level_tokens(call.sizes)
    lefts = call.left.to(real).split(counts, dim=1)
    rights = lefts if call.right is None else call.right.to(real).split(counts, dim=1)
    return torch.stack([left.mT @ right for left, right in zip(lefts, rights, strict=True)], dim=1)


def level_linear(call: LinearCall) -> Tensor:
    tokens, matrices, sizes = call
    pairs = zip(tokens.split(level_tokens(sizes), dim=1), matrices.unbind(1), strict=True)
    return torch.cat([level @ matrix.to(tokens.dtype).mT for level, matrix in pairs], dim=1)
