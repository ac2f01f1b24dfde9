"""The cross-task interaction transformer (CIT), in which one task's stream reads the other's."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops.nn import _fused
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._layers import FeedForward, LevelBatchNorm, depthwise, linear
from unihead_ops.ops._checks import check_shape
from unihead_ops.ops.channel_attention import channel_attention_levels

HEADS = 2

LocalityForm = Literal["released", "paper"]


class CrossTaskAttention(nn.Module):
    """Channel attention whose queries come from the other stream, and keys and values from both."""

    temperature: Tensor

    def __init__(self, channels: int, *, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.own_norm = nn.LayerNorm(channels)
        self.other_norm = nn.LayerNorm(channels)
        self.query = linear(channels, channels, bias=False)
        # Each gives half of every head's keys and values: (key or value, head, half a head).
        self.own_key_value = linear(channels, channels, bias=False)
        self.other_key_value = linear(channels, channels, bias=False)
        self.project = linear(channels, channels)
        if normalize:
            self.temperature = nn.Parameter(torch.ones(HEADS))
        else:
            self.register_buffer("temperature", torch.full((HEADS,), (channels // HEADS) ** -0.5))

    def forward(self, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
        own, other = self.own_norm(own), self.other_norm(other)
        projections = self.query(other), self.own_key_value(own), self.other_key_value(other)
        return self.project(self.attend(*projections, sizes))

    def attend(self, query: Tensor, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
        """The attention between three projections of the tokens, each `(B, S, C)`."""
        halves = [key_value.unflatten(-1, (2, HEADS, -1)) for key_value in (own, other)]
        key, value = torch.cat(halves, dim=-1).unbind(2)
        query = query.unflatten(-1, (HEADS, -1))
        return channel_attention_levels(
            query, key, value, self.temperature, sizes, normalize=self.normalize
        ).flatten(2)


class LocalityBlock(nn.Module):
    """LayerNorm and a chain of depthwise convolutions, on `(B, H, W, C)`.

    As released, the kernels are 1, 3, 3 and 1 wide, with GELU and BatchNorm between them.
    In the paper they are 1, 3 and 1 wide, with nothing between them.
    """

    def __init__(self, channels: int, form: LocalityForm) -> None:
        super().__init__()
        kernels = (1, 3, 3, 1) if form == "released" else (1, 3, 1)
        self.norm = nn.LayerNorm(channels)
        self.convs = nn.ModuleList(depthwise(channels, size) for size in kernels)
        self.batch_norms = nn.ModuleList(
            LevelBatchNorm(channels) for _ in kernels[1:] if form == "released"
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x).permute(0, 3, 1, 2)
        for index, conv in enumerate(self.convs):
            x = conv(x)
            if index < len(self.batch_norms):
                x = self.batch_norms[index](F.gelu(x))
        return x.permute(0, 2, 3, 1)


class CrossTaskTransformer(nn.Module):
    """Cross-task channel attention, a locality block and a feed-forward layer.

    Takes its `own` and the `other` stream, both `(B, C, H, W)`, and returns the new `own`.

    Args:
        channels: a multiple of 4. There are two heads.
        cross_task: False gives self-attention, with the same parameters: `other` is ignored.
        normalize: whether queries and keys have unit length and a learnt temperature, as
            released. False gives the paper's Equation 6, with a fixed scale of 1/√d.
        locality: "released", "paper" for the paper's Equation 7, or None for no locality block.
        final_norm: whether to end with one more LayerNorm, as RepPoints does.
    """

    def __init__(
        self,
        channels: int = 256,
        *,
        cross_task: bool = True,
        normalize: bool = True,
        locality: LocalityForm | None = "released",
        final_norm: bool = False,
    ) -> None:
        super().__init__()
        check_count("channels", channels, least=1, multiple_of=2 * HEADS)
        if locality not in ("released", "paper", None):
            raise ValueError(f"locality is {locality!r}; expected 'released', 'paper' or None")
        self.channels = channels
        self.cross_task = cross_task
        self.attention = CrossTaskAttention(channels, normalize=normalize)
        self.locality = LocalityBlock(channels, locality) if locality else None
        self.feed_forward = FeedForward(channels, 2 * channels)
        self.final_norm = nn.LayerNorm(channels) if final_norm else None

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        check_maps({"own": own, "other": other}, self.channels)
        check_shape("other", other, own.shape)
        if _fused.applies(self, [own]):
            return _fused.run_cit(self, own, other)
        sizes = list(own.shape[2:])
        x, y = (m.permute(0, 2, 3, 1).flatten(1, 2) for m in (own, other))
        x = (x + self.attention(x, y if self.cross_task else x, sizes)).unflatten(1, sizes)
        if self.locality is not None:
            x = x + self.locality(x)
        x = x + self.feed_forward(x)
        if self.final_norm is not None:
            x = self.final_norm(x)
        return x.permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return f"cross_task={self.cross_task}, normalize={self.attention.normalize}"
