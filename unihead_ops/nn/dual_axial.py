"""The dual-axial aggregation transformer (DAT), which gives every token a global view."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops.nn import _fused
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._layers import FeedForward, linear
from unihead_ops.ops.dual_axial_attention import dual_axial_attention_levels

HEAD_SIZE = 16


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
        self.qkv = linear(channels, 5 * half, bias=False)
        self.cab_weight = nn.Parameter(0.01 * torch.randn(2, half, 3, 3)) if cab else None
        self.cab_bias = nn.Parameter(torch.zeros(2, half)) if cab else None
        self.project = linear(channels, channels)
        self.feed_forward = FeedForward(channels, 4 * channels)

    def forward(self, x: Tensor) -> Tensor:
        check_maps({"x": x}, self.channels)
        if _fused.applies(self, [x]):
            return _fused.run_dat(self, x)
        height, width = x.shape[2:]
        x = self.pad(x).permute(0, 2, 3, 1)
        sizes = list(x.shape[1:3])
        attended = self.attend(self.qkv(self.norm(x.flatten(1, 2))), sizes)
        x = x + self.project(attended).unflatten(1, sizes)
        x = x + self.feed_forward(x)
        return self.crop(x.permute(0, 3, 1, 2), height, width)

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
