"""The feature pyramid."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from unihead_models.parts.layers import WIDTH, conv_block


class FeaturePyramid(nn.Module):
    """A top-down feature pyramid of `WIDTH` channels.

    Args:
        channels: Those of the backbone's maps, finest first.
        p6_from: What the convolutions of P6 and P7 start from; `None` adds neither level.
        relu_before_p7: Put a ReLU between them.
        norm: Follow every convolution with GroupNorm.
    """

    out_channels = WIDTH

    def __init__(
        self,
        channels: Sequence[int],
        p6_from: Literal["c5", "p5"] | None,
        relu_before_p7: bool = False,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.p6_from, self.relu_before_p7 = p6_from, relu_before_p7
        self.lateral = nn.ModuleList(conv_block(width, 1, norm=norm) for width in channels)
        self.output = nn.ModuleList(conv_block(WIDTH, 3, norm=norm) for _ in channels)
        if p6_from is not None:
            self.p6 = conv_block(channels[-1] if p6_from == "c5" else WIDTH, 3, stride=2, norm=norm)
            self.p7 = conv_block(WIDTH, 3, stride=2, norm=norm)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [conv(x) for conv, x in zip(self.lateral, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            merged[fine] = merged[fine] + F.interpolate(merged[fine + 1], merged[fine].shape[2:])
        levels = [conv(x) for conv, x in zip(self.output, merged, strict=True)]
        if self.p6_from is None:
            return levels
        p6 = self.p6(maps[-1] if self.p6_from == "c5" else levels[-1])
        return [*levels, p6, self.p7(p6.relu() if self.relu_before_p7 else p6)]
