"""The feed-forward layer in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def feed_forward(
    input: Tensor, expand: Tensor, expand_bias: Tensor, reduce: Tensor, reduce_bias: Tensor
) -> Tensor:
    outputs = []
    for stream, x in enumerate(input.unbind(-2)):
        hidden = F.gelu(F.linear(x, expand[stream], expand_bias[stream]))
        outputs.append(F.linear(hidden, reduce[stream], reduce_bias[stream]))
    return torch.stack(outputs, dim=-2)
