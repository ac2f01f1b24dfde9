"""The feed-forward block in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops.ops.tower.feed_forward.call import Call


def feed_forward(call: Call) -> tuple[Tensor]:
    input, branch, expand, expand_bias, reduce, reduce_bias, eps, _ = call
    total = input + branch
    outputs = []
    for stream, x in enumerate(F.layer_norm(total, total.shape[-1:], eps=eps).unbind(-2)):
        hidden = F.gelu(F.linear(x, expand[stream], expand_bias[stream].to(x.dtype)))
        outputs.append(F.linear(hidden, reduce[stream], reduce_bias[stream]))
    return (total + torch.stack(outputs, dim=-2),)
