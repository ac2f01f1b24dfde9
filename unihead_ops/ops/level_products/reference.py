"""The per-level products in plain eager PyTorch."""

import torch
from torch import Tensor

from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops._tensors import wide_type


def level_gram(tokens: Tensor, sizes: list[int]) -> Tensor:
    levels = tokens.to(wide_type(tokens)).split(level_tokens(sizes), dim=1)
    return torch.stack([level.mT @ level for level in levels], dim=1)


def level_linear(tokens: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    pairs = zip(tokens.split(level_tokens(sizes), dim=1), matrices.unbind(1), strict=True)
    return torch.cat([level @ matrix.to(tokens.dtype).mT for level, matrix in pairs], dim=1)
