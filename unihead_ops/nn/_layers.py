"""The small layers that the tower's blocks are made of, with their initial values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops._core.torch_private import buffers_of, layers_of
from unihead_ops.nn._folding import after_norms, joined
from unihead_ops.nn._recognition import (
    has_parameters,
    is_layer_norm,
    is_linear,
    is_stock,
)
from unihead_ops.ops.tower.feed_forward import feed_forward
from unihead_ops.ops.tower.fold_layers import Layer, Stack
from unihead_ops.ops.tower.fold_layers.call import NARROW, STACKED


class ResidualSum(NamedTuple):
    """Tokens as a sum that is still to be done, which the next norm does as it reads."""

    residual: Tensor
    branch: Tensor


def new_linear(in_features: int, out_features: int, *, bias: bool = True) -> nn.Linear:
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


def new_depthwise(channels: int, size: int) -> nn.Conv2d:
    return initialised(nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels))


class FeedForward(nn.Module):
    """The residual branch that ends a block: LayerNorm, then two linear layers with a GELU."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.expand = new_linear(channels, hidden)
        self.reduce = new_linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(F.gelu(self.expand(self.norm(x))))


def is_feed_forward(block: object, channels: int, hidden: int) -> bool:
    if not is_stock(block, FeedForward):
        return False
    layers = layers_of(block)
    return (
        is_layer_norm(layers.get("norm"), channels)
        and is_linear(layers.get("expand"), channels, hidden)
        and is_linear(layers.get("reduce"), hidden, channels)
    )


def feed_forward_stacks(blocks: Sequence[FeedForward]) -> dict[str, Stack]:
    norms, expands = [block.norm for block in blocks], [block.expand for block in blocks]
    return {
        "expand": after_norms(norms, expands, NARROW | STACKED),
        "reduce": joined([block.reduce for block in blocks], NARROW | STACKED),
    }


def fused_feed_forward(first: FeedForward, layers: Mapping[str, Layer], x: ResidualSum) -> Tensor:
    """`x + block(x)` for each stream of `(B, S, streams, C)` tokens, and its own folded block."""
    return feed_forward(*x, *layers["expand"], *layers["reduce"], eps=first.norm.eps)


class LevelBatchNorm(nn.BatchNorm2d):
    """BatchNorm that takes its running values for one 1×1 map, which has no variance."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.track_running_stats and input.numel() == self.num_features:
            # Finer levels of the next call update the buffers in place before this one's backward.
            mean, variance = (x.clone() for x in self.running_values())
            return F.batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(input)

    def running_values(self) -> tuple[Tensor, Tensor]:
        assert self.running_mean is not None
        assert self.running_var is not None
        return self.running_mean, self.running_var


def is_batch_norm(layer: object, channels: int) -> bool:
    """Whether `layer` is a `LevelBatchNorm` that keeps exponential averages, as it is built to."""
    if not (is_stock(layer, LevelBatchNorm) and has_parameters(layer, (channels,), bias=True)):
        return False
    mean, variance, steps = running_buffers(layer)
    return (
        layer.track_running_stats
        and layer.momentum is not None
        and mean is not None
        and variance is not None
        and steps is not None
        and mean.shape == variance.shape == (channels,)
    )


def running_buffers(norm: LevelBatchNorm) -> tuple[Any, Any, Any]:
    """The mean, the variance and the number of steps, each None if it is no longer a buffer."""
    buffers = buffers_of(norm)
    return (
        buffers.get("running_mean"),
        buffers.get("running_var"),
        buffers.get("num_batches_tracked"),
    )
