"""timm's Swin Transformer, as detectors use it: on any size, with a norm on each output."""

from collections.abc import Sequence
from typing import Any

from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torch.nn import functional as F

from unihead_models.backbones.base import Backbone


class _PadThenShiftBlock(SwinTransformerBlock):
    """Pads to whole windows before the cyclic shift, as the checkpoints were trained.

    timm shifts first, which puts the padding between the map's two ends and outside its mask.
    """

    def _attn(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        padding = (0, 0, 0, -width % self.window_size[1], 0, -height % self.window_size[0])
        return super()._attn(F.pad(x, padding))[:, :height, :width]


class Swin(Backbone):
    """Its window never shrinks and its shift is never dropped, however small the map."""

    size_multiple = 4  # one patch
    weight_decay = 0.05

    def __init__(
        self, name: str, strides: Sequence[int], pretrained: bool, **timm_options: Any
    ) -> None:
        super().__init__(
            name, strides, pretrained, strict_img_size=False, always_partition=True, **timm_options
        )
        for block in self.body.modules():
            if isinstance(block, SwinTransformerBlock):
                block.__class__ = _PadThenShiftBlock
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in self.channels)

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        maps = zip(self.norms, self.body(pixels), strict=True)
        return [norm(x).permute(0, 3, 1, 2) for norm, x in maps]
