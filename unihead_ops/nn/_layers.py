"""The small layers that the tower's blocks are made of, with their initial values."""

import torch.nn.functional as F
from torch import Tensor, nn


def linear(in_features: int, out_features: int, *, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=bias)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def initialised(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.normal_(conv.weight, std=0.01)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def depthwise(channels: int, size: int) -> nn.Conv2d:
    return initialised(nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels))


class FeedForward(nn.Module):
    """The residual branch that ends a block: LayerNorm, then two linear layers with a GELU."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.expand = linear(channels, hidden)
        self.reduce = linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(F.gelu(self.expand(self.norm(x))))


class LevelBatchNorm(nn.BatchNorm2d):
    """BatchNorm that takes its running values for one 1×1 map, which has no variance."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.numel() == self.num_features:
            # Finer levels of the next call update the buffers in place before this one's backward.
            mean, variance = (x.clone() for x in self.running_values())
            return F.batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(input)

    def running_values(self) -> tuple[Tensor, Tensor]:
        assert self.running_mean is not None
        assert self.running_var is not None
        return self.running_mean, self.running_var
