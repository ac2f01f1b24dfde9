"""Channel attention in plain eager PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops.ops._levels import level_tokens

NORM_FLOOR = 1e-12


def channel_attention(
    q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, *, normalize: bool = True
) -> Tensor:
    """The eager form of `unihead_ops.channel_attention`."""
    if normalize:
        q, k = _normalize_over_tokens(q), _normalize_over_tokens(k)
    gram = q.permute(0, 2, 3, 1) @ k.transpose(1, 2)
    weights = (gram * temperature[:, None, None]).softmax(dim=-1).to(v.dtype)
    return (v.transpose(1, 2) @ weights.transpose(-1, -2)).transpose(1, 2).contiguous()


def channel_attention_levels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    temperature: Tensor,
    sizes: Sequence[int],
    *,
    normalize: bool = True,
) -> Tensor:
    """The eager form of the operator over all of a pyramid's levels."""
    counts = level_tokens(sizes)
    levels = zip(q.split(counts, 1), k.split(counts, 1), v.split(counts, 1), strict=True)
    outputs = [channel_attention(*qkv, temperature, normalize=normalize) for qkv in levels]
    return torch.cat(outputs, dim=1)


def _normalize_over_tokens(x: Tensor) -> Tensor:
    # Float16 holds neither the floor nor the norm of many large values.
    wide = x.float() if x.dtype == torch.float16 else x
    return F.normalize(wide, dim=1, eps=NORM_FLOOR).to(x.dtype)
