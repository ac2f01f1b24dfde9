"""The residual sum and LayerNorm in plain eager PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def add_layer_norm(
    input: Tensor, branch: Tensor | None, *, eps: float, centre: float = 0.0
) -> tuple[Tensor, Tensor]:
    total = input if branch is None else input + branch
    return total, F.layer_norm(total, total.shape[-1:], eps=eps) + centre
