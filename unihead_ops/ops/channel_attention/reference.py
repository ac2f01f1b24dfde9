"""Channel attention in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops._core.levels import level_tokens
from unihead_ops.ops.channel_attention.call import Call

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


def on_levels(call: Call) -> tuple[Tensor]:
    """The operator's reference, over all of a pyramid's levels."""
    levels = zip(*[x.split(level_tokens(call.sizes), dim=1) for x in call[:3]], strict=True)
    outputs = [
        channel_attention(q, k, v, call.temperature, normalize=call.normalize) for q, k, v in levels
    ]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1),)


def _normalize_over_tokens(x: Tensor) -> Tensor:
    # Float16 holds neither the floor nor the norm of many large values.
    wide = x.float() if x.dtype == torch.float16 else x
    return F.normalize(wide, dim=1, eps=NORM_FLOOR).to(x.dtype)
