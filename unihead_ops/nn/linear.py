"""A linear layer for many tokens."""

import torch
from torch import Tensor, nn

from unihead_ops.ops.linear import linear


class WideLinear(nn.Linear):
    """`nn.Linear`, by the fastest route on a CPU. See ops/linear/products.py."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.ndim > 1 and not torch.is_autocast_enabled("cpu"):
            return linear(input, self.weight, self.bias)
        return super().forward(input)
