"""A linear layer for many tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops.nn._recognition import ORDINARY_TENSORS
from unihead_ops.ops.tower.linear import linear


class WideLinear(nn.Linear):
    """`nn.Linear`, by the fastest route on a CPU. See ops/tower/linear/matmul.py."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            input.is_cpu
            and input.ndim > 1
            and input.dtype == weight.dtype == torch.float32
            and type(weight) in ORDINARY_TENSORS
            and not torch.is_autocast_enabled("cpu")
        ):
            return linear(input, weight, self.bias)
        return F.linear(input, weight, self.bias)
