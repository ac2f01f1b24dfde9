"""The feed-forward block in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def feed_forward(
    input: Tensor,
    branch: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    eps: float,
) -> Tensor:
    total = input + branch
    outputs = []
    for stream, x in enumerate(F.layer_norm(total, total.shape[-1:], eps=eps).unbind(-2)):
        hidden = F.gelu(F.linear(x, expand[stream], expand_bias[stream].to(x.dtype)))
        outputs.append(F.linear(hidden, reduce[stream], reduce_bias[stream]))
    return total + torch.stack(outputs, dim=-2)
