"""The residual sum and LayerNorm in plain eager PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from unihead_ops.ops.tower.layer_norm.call import Call


def add_layer_norm(call: Call) -> tuple[Tensor, Tensor]:
    total = call.input if call.branch is None else call.input + call.branch
    return total, F.layer_norm(total, total.shape[-1:], eps=call.eps) + call.centre
