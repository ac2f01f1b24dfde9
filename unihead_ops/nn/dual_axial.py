"""The dual-axial aggregation transformer (DAT), which gives every token a global view."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops._core.levels import level_sizes, to_levels, to_tokens
from unihead_ops._core.tensors import autocast
from unihead_ops._core.torch_private import layers_of
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._folding import after_norms, joined
from unihead_ops.nn._layers import (
    FeedForward,
    ResidualSum,
    feed_forward_stacks,
    fused_feed_forward,
    is_feed_forward,
    new_linear,
)
from unihead_ops.nn._recognition import call_can_fuse, is_layer_norm, is_linear
from unihead_ops.ops.dual_axial_attention import dual_axial_attention_levels
from unihead_ops.ops.tower.fold_layers import fold_layers
from unihead_ops.ops.tower.fold_layers.call import NARROW
from unihead_ops.ops.tower.layer_norm import add_layer_norm
from unihead_ops.ops.tower.linear import linear

HEAD_SIZE = 16
EXPANSION = 4  # Of the feed-forward layer.


class DualAxialTransformer(nn.Module):
    """Attention along columns and rows at half width, then a feed-forward layer.

    Takes and returns `(B, C, H, W)`.

    Args:
        channels: a multiple of 32. Each axis has `channels / 32` heads of 16.
        stripe: how many neighbouring columns, or rows, attend to each other.
        cab: whether to add the cross-axis aggregation block, a depthwise 3×3 of the values.
    """

    def __init__(self, channels: int = 256, *, stripe: int = 1, cab: bool = True) -> None:
        super().__init__()
        check_count("channels", channels, least=1, multiple_of=2 * HEAD_SIZE)
        check_count("stripe", stripe, least=1)
        self.channels = channels
        self.stripe = stripe
        half = channels // 2
        self.norm = nn.LayerNorm(channels)
        # Column queries, column keys, row queries, row keys, and the values that both axes share.
        self.qkv = new_linear(channels, 5 * half, bias=False)
        self.cab_weight = nn.Parameter(0.01 * torch.randn(2, half, 3, 3)) if cab else None
        self.cab_bias = nn.Parameter(torch.zeros(2, half)) if cab else None
        self.project = new_linear(channels, channels)
        self.feed_forward = FeedForward(channels, EXPANSION * channels)

    def forward(self, x: Tensor) -> Tensor:
        check_maps({"x": x}, self.channels)
        if not (call_can_fuse([x]) and self.recognises_itself()):
            return self._plain(x)
        sizes = level_sizes([x])
        tokens = self.fused(autocast(to_tokens([x])).contiguous(), sizes)
        return to_levels(tokens.to(x.dtype), sizes)[0]

    def _plain(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = self.pad(x).permute(0, 2, 3, 1)
        sizes = list(x.shape[1:3])
        attended = self.attend(self.qkv(self.norm(x.flatten(1, 2))), sizes)
        x = x + self.project(attended).unflatten(1, sizes)
        x = x + self.feed_forward(x)
        return self.crop(x.permute(0, 3, 1, 2), height, width)

    def recognises_itself(self) -> bool:
        """Whether every layer that `fused` skips is still what `__init__` made."""
        layers, channels = layers_of(self), self.channels
        return (
            is_layer_norm(layers.get("norm"), channels)
            and is_linear(layers.get("qkv"), channels, 5 * channels // 2, bias=False)
            and is_linear(layers.get("project"), channels, channels)
            and is_feed_forward(layers.get("feed_forward"), channels, EXPANSION * channels)
        )

    def fused(self, tokens: Tensor, sizes: list[int]) -> Tensor:
        """The block on all levels at once, as `(B, S, C)` tokens."""
        if self.stripe == 1:
            return self._fused_on_whole_stripes(tokens, sizes)
        levels = to_levels(tokens, sizes)
        padded = [self.pad(level) for level in levels]
        sizes = level_sizes(padded)
        results = to_levels(self._fused_on_whole_stripes(to_tokens(padded), sizes), sizes)
        pairs = zip(results, levels, strict=True)
        return to_tokens([self.crop(result, *level.shape[2:]) for result, level in pairs])

    def _fused_on_whole_stripes(self, tokens: Tensor, sizes: list[int]) -> Tensor:
        stacks = {
            "qkv": after_norms([self.norm], [self.qkv], NARROW),
            "project": joined([self.project], NARROW),
            **feed_forward_stacks([self.feed_forward]),
        }
        layers = fold_layers(tokens, stacks)
        residual, normal = add_layer_norm(tokens, None, eps=self.norm.eps)
        branch = linear(self.attend(linear(normal, *layers["qkv"]), sizes), *layers["project"])
        one_stream = ResidualSum(residual.unsqueeze(2), branch.unsqueeze(2))
        return fused_feed_forward(self.feed_forward, layers, one_stream).squeeze(2)

    def attend(self, qkv: Tensor, sizes: list[int]) -> Tensor:
        """Both axes' results side by side, `(B, S, C)`, from the projected tokens."""
        return dual_axial_attention_levels(
            qkv.unflatten(-1, (5, self.channels // (2 * HEAD_SIZE), HEAD_SIZE)),
            sizes,
            stripe=self.stripe,
            cab_weight=self.cab_weight,
            cab_bias=self.cab_bias,
        ).flatten(2)

    def pad(self, x: Tensor) -> Tensor:
        """Adds zeros at the bottom and right, up to whole stripes."""
        if self.stripe == 1:
            return x
        below, right = (self.stripe - 1 - (n - 1) % self.stripe for n in x.shape[2:])
        return F.pad(x, (0, right, 0, below))

    def crop(self, x: Tensor, height: int, width: int) -> Tensor:
        return x if self.stripe == 1 else x.narrow(2, 0, height).narrow(3, 0, width)

    def extra_repr(self) -> str:
        return f"stripe={self.stripe}, cab={self.cab_weight is not None}"
