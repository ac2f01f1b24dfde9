"""Any timm network with feature maps, as a detector's backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from unihead_models.parts.inputs import Normalization, round_up


@dataclass(frozen=True)
class BackboneOptions:
    """The options of `create_model` that concern the backbone.

    Attributes:
        freeze_backbone: Freeze what the detector's paper froze. Training from scratch needs False.
        backbone_tag: timm's tag for the pretrained weights, such as `"a1_in1k"`.
        drop_path: The stochastic depth of the last block.
        caffe_style: A ResNet with Caffe's strides and input, as in the released FCOS.
    """

    freeze_backbone: bool = True
    backbone_tag: str | None = None
    drop_path: float | None = None
    caffe_style: bool = False


@dataclass(frozen=True)
class Freezing:
    """What a detector freezes, besides BatchNorm's statistics."""

    early_stages: bool = True  # a ResNet's stem and first stage
    norm_affine: bool = False  # BatchNorm's scale and shift


class Backbone(nn.Module):
    """Gives one channels-last map for each of `strides`.

    Attributes:
        body: timm's network.
        channels: The width of each map.
        normalization: What the network expects of its input.
        idle_parameters: The names of those that only serve maps which the detector leaves out.
    """

    body: Any
    size_multiple = 32  # of the input's height and width
    weight_decay = 0.2  # in UniHead's recipe
    idle_parameters: tuple[str, ...] = ()

    def __init__(
        self, name: str, strides: Sequence[int], pretrained: bool, **timm_options: Any
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        last = tuple(range(-len(strides), 0))
        body: Any = timm.create_model(
            name, pretrained, features_only=True, out_indices=last, **timm_options
        )
        self.body = body
        self.channels: list[int] = body.feature_info.channels()
        self._reductions: list[int] = body.feature_info.reduction()
        config = body.pretrained_cfg
        self.normalization = Normalization(tuple(config["mean"]), tuple(config["std"]))
        self._frozen_statistics = False

    def freeze(self, freezing: Freezing) -> None:
        """Makes BatchNorm use its running statistics from now on, and applies `freezing`."""
        self._frozen_statistics = True
        if freezing.norm_affine:
            for norm in self._batch_norms():
                norm.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self._use_batch_statistics(mode and not self._frozen_statistics)
        return self

    def _batch_norms(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, _BatchNorm)]

    def _use_batch_statistics(self, use: bool) -> None:
        for norm in self._batch_norms():
            norm.training = use

    def forward(self, pixels: Tensor) -> list[Tensor]:
        images, _, height, width = pixels.shape
        if self.training and not self._frozen_statistics:
            # The last map of one tiny image is a single cell, which has no variance.
            self._use_batch_statistics(images > 1 or max(height, width) > self._reductions[-1])
        patch = self._reductions[-1]
        if patch & (patch - 1):  # DINOv2's patches of 14 pixels do not tile a padded batch.
            fitted = round_up(height, patch), round_up(width, patch)
            pixels = F.interpolate(pixels, fitted, mode="bilinear")
        maps = []
        for x, stride, reduction in zip(
            self.feature_maps(pixels), self.strides, self._reductions, strict=True
        ):
            if reduction != stride:  # A plain vision transformer has all its maps at one stride.
                x = F.interpolate(x, (height // stride, width // stride), mode="bilinear")
            maps.append(x.contiguous(memory_format=torch.channels_last))
        if self.training and self.idle_parameters:
            # DDP refuses a parameter that gets no gradient.
            idle = sum(self.get_parameter(name).sum() for name in self.idle_parameters)
            maps[-1] = maps[-1] + 0 * idle
        return maps

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """The network's own maps, as NCHW."""
        maps = self.body(pixels)
        if getattr(self.body, "output_fmt", "NCHW") == "NHWC":
            return [x.permute(0, 3, 1, 2) for x in maps]
        return maps
